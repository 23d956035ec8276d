#include "cpu/decode.hpp"

#include "cpu/backend.hpp"
#include "cpu/check_ids.hpp"
#include "cpu/row_access.hpp"
#include "cpu/staged_output.hpp"
#include "cpu/tally.hpp"

namespace wholestore::cpu {
namespace {

template <Codec kCodec>
void decode(const RowDecoder<kCodec> decoder, const uint8_t* __restrict codes, int64_t count,
            float* __restrict out) {
  for_each_code<kCodec>(codes, count, [=](int64_t i, int32_t code) { out[i] = decoder(code); });
}

// claim(count) gives room for the next numbers of the result, of which there are at most `piece`.
template <Codec kCodec, class Claim>
void decode_range(const CodedTable table, const IdView ids, int64_t begin, int64_t end,
                  int64_t piece, Claim claim) {
  const auto locate = [&](int64_t i) { return row_or_null(table.rows, ids[i]); };
  visit_rows(table.rows.row_bytes, begin, end, locate, [&](int64_t, const std::byte* row) {
    for (int64_t done = 0; done < table.width; done += piece) {
      const int64_t count = std::min(piece, table.width - done);
      float* out = claim(count);
      if (row == nullptr) {
        std::fill_n(out, count, 0);
      } else {
        decode(decoder_of<kCodec>(row, table.rows.row_bytes), codes_at<kCodec>(row, done), count,
               out);
      }
    }
  });
}

#ifdef __x86_64__
// Straight from the registers, for a result whose rows are aligned to 32 bytes.
WHOLESTORE_AVX2 void stream_int8_row(const std::byte* row, int64_t width, float* out) {
  const auto decoder = decoder_of<Codec::int8>(row, coded_bytes(Codec::int8, width));
#pragma GCC unroll 4
  for (int64_t i = 0; i < width; i += 8) _mm256_stream_ps(out + i, decode_eight(decoder, row + i));
}

void stream_int8(const CodedTable table, const IdView ids, int64_t begin, int64_t end, float* out) {
  const auto locate = [&](int64_t i) { return row_or_null(table.rows, ids[i]); };
  visit_rows(table.rows.row_bytes, begin, end, locate, [&](int64_t i, const std::byte* row) {
    if (row == nullptr) return void(std::fill_n(out + i * table.width, table.width, 0));
    stream_int8_row(row, table.width, out + i * table.width);
  });
  Avx2::finish_streaming();
}
#endif

}  // namespace

void CpuBackend::gather_decoded(const CodedTable& table, IdView ids, float* out, bool skip_negative,
                                const Execution& execution) {
  check_ids(instructions_, ids, table.rows.rows, {.negative = skip_negative});
  count_rows(instructions_, ids, execution.tally);
  const int64_t out_bytes = table.width * sizeof(float);
  const bool streaming = is_worth_streaming(instructions_, out, ids.count, out_bytes);
  with_codec(table.codec, [&]<Codec kCodec>(std::integral_constant<Codec, kCodec>) {
    const auto run = [&]<class Simd>(Simd, int64_t begin, int64_t end) {
      float* next = out + begin * table.width;
      if (!streaming) {
        return decode_range<kCodec>(table, ids, begin, end, table.width,
                                    [&](int64_t count) { return (next += count) - count; });
      }
#ifdef __x86_64__
      if constexpr (kCodec == Codec::int8 && std::is_same_v<Simd, Avx2>) {
        const bool aligned = (reinterpret_cast<uintptr_t>(out) | out_bytes) % 32 == 0;
        if (aligned) return stream_int8(table, ids, begin, end, out);
      }
#endif
      StagedOutput<Simd> staged(reinterpret_cast<std::byte*>(next));
      decode_range<kCodec>(
          table, ids, begin, end, StagedOutput<Simd>::kMostClaimed / sizeof(float),
          [&](int64_t count) { return reinterpret_cast<float*>(staged.claim(count * 4)); });
      staged.finish();
      Simd::finish_streaming();
    };
    for_ranges(execution, ids.count, rows_per_task(out_bytes), run);
  });
}

}  // namespace wholestore::cpu
