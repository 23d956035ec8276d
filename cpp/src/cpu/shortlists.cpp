#include "cpu/shortlists.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "cpu/products.hpp"
#include "cpu/simd.hpp"
#include "cpu/thread_pool.hpp"

namespace wholestore::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

}  // namespace

Shortlists::Shortlists(const ShortlistQueries& queries)
    : queries_(queries),
      panels_(round_up(queries.count, kPanel) * queries.width),
      floors_(queries.count),
      heap_locks_(queries.count) {
  for (int64_t query = 0; query < queries.count; ++query) {
    floors_[query] = -kInfinity;
    for (int64_t at = 0; at < queries.width; ++at) {
      panels_[(query / kPanel * queries.width + at) * kPanel + query % kPanel] =
          queries.vectors[query * queries.width + at];
    }
  }
}

void Shortlists::add(const ScoredRows& rows, int threads) {
  const int64_t bytes_of_work = queries_.width * sizeof(float) * ceil_div(queries_.count, 4);
  const int64_t grain = round_up(ceil_div(256 << 10, bytes_of_work + kCacheLine), kTile);
  // So few queries would leave most of a panel unused. That still pays for very short rows.
  const bool by_row = queries_.count <= 2 && queries_.width >= 16;
  const InstructionSet instructions = best_instruction_set();
  parallel_for(threads, rows.count, grain, [&](int64_t begin, int64_t end) {
    float greatest = 0;
    with_widest_instruction_set(instructions, [&](auto simd) {
      constexpr int kLanes = decltype(simd)::kVectorBytes / sizeof(float);
      greatest =
          by_row ? scan_by_row<kLanes>(rows, begin, end) : scan_by_tile<kLanes>(rows, begin, end);
    });
    const std::lock_guard lock(norm_lock_);
    greatest_squared_norm_ = std::max(greatest_squared_norm_, greatest);
  });
}

float Shortlists::greatest_norm() const { return std::sqrt(greatest_squared_norm_); }

Shortlists::Scoring Shortlists::scoring_of(float squared_norm, float& greatest) const {
  if (!(squared_norm <= greatest)) greatest = std::isnan(squared_norm) ? kInfinity : squared_norm;
  if (queries_.metric == Metric::dot) return {1, 0};
  if (queries_.metric == Metric::l2) return {2, -squared_norm};
  return {1 / std::max(std::sqrt(squared_norm), queries_.smallest_norm), 0};
}

// Both scans return the greatest squared norm.
template <int kLanes>
float Shortlists::scan_by_row(const ScoredRows& rows, int64_t begin, int64_t end) {
  const int64_t width = queries_.width;
  float greatest = 0;
  for (int64_t row = begin; row < end; ++row) {
    const float* vector = rows.vectors + row * width;
    const auto [factor, offset] = scoring_of(dot<kLanes, true>(vector, vector, width), greatest);
    for (int64_t query = 0; query < queries_.count; ++query) {
      const float product = dot<kLanes>(vector, queries_.vectors + query * width, width);
      const float score = product * factor + offset;
      if (score > floor_of(query)) offer(rows, row, query, score);
    }
  }
  return greatest;
}

template <int kLanes>
float Shortlists::scan_by_tile(const ScoredRows& rows, int64_t begin, int64_t end) {
  const int64_t width = queries_.width;
  float greatest = 0;
  for (int64_t tile = begin; tile < end; tile += kTile) {
    const int count = std::min<int64_t>(kTile, end - tile);
    const float* vectors[kTile];
    Scoring scorings[kTile];
    for (int row = 0; row < kTile; ++row) {  // a short tile repeats its last row
      vectors[row] = rows.vectors + (tile + std::min(row, count - 1)) * width;
      scorings[row] = scoring_of(dot<kLanes>(vectors[row], vectors[row], width), greatest);
    }
    for (int64_t first = 0; first < queries_.count; first += kPanel) {
      float scores[kTile][kPanel], peaks[kPanel];
      for (int row = 0; row < kTile; row += kRowsAtOnce<kLanes>) {
        multiply<kLanes>(vectors + row, panels_.data() + first * width, width, scores + row);
      }
      std::fill_n(peaks, kPanel, -kInfinity);
      // In this form the compiler gives each query a lane.
#pragma GCC unroll 1
      for (int i = 0; i < kPanel; ++i) {
#pragma GCC unroll 24
        for (int row = 0; row < kTile; ++row) {
          scores[row][i] = scores[row][i] * scorings[row].factor + scorings[row].offset;
          peaks[i] = scores[row][i] > peaks[i] ? scores[row][i] : peaks[i];
        }
      }
      for (int64_t query = first; query < std::min(first + kPanel, queries_.count); ++query) {
        const int i = query - first;
        for (int row = 0; row < count && peaks[i] > floor_of(query); ++row) {
          if (scores[row][i] > floor_of(query)) offer(rows, tile + row, query, scores[row][i]);
        }
      }
    }
  }
  return greatest;
}

[[gnu::noinline]] void Shortlists::offer(const ScoredRows& rows, int64_t row, int64_t query,
                                         float score) {
  const int64_t place = rows.first_place + row, size = queries_.size;
  const std::span excluded(rows.excluded, rows.excluded_count);
  for (const Exclusion& pair : std::ranges::equal_range(excluded, place, {}, &Exclusion::place)) {
    if (pair.query == query) return;
  }
  float* scores = queries_.scores + query * size;
  int64_t* places = queries_.places + query * size;
  const std::lock_guard lock(heap_locks_[query]);
  if (score <= scores[0]) return;
  int64_t hole = 0;
  for (int64_t child = 1; child < size; child = 2 * hole + 1) {
    child += child + 1 < size && scores[child + 1] < scores[child];
    if (scores[child] >= score) break;
    scores[hole] = scores[child];
    places[hole] = places[child];
    hole = child;
  }
  scores[hole] = score;
  places[hole] = place;
  floors_[query].store(scores[0], std::memory_order_relaxed);
}

}  // namespace wholestore::cpu
