#include <cmath>

#include "backends.hpp"

using namespace wholestore;
using namespace wholestore::test;

TEST_CASE_TEMPLATE("a divider agrees with the processor's division", Word, uint32_t, uint64_t) {
  std::mt19937_64 random(0);
  const auto any_size = [&] {
    return static_cast<Word>(random()) >> random() % (8 * sizeof(Word));
  };
  bool exact = true;
  for (int i = 0; i < 200000; ++i) {
    const Word divisor = std::max<Word>(1, any_size()), multiple = any_size() / divisor * divisor;
    for (const Word dividend : {any_size(), multiple, Word(multiple - 1), Word(~Word{0})}) {
      exact &= Divider<Word>(divisor).quotient(dividend) == dividend / divisor;
    }
  }
  CHECK(exact);
}

#ifdef __aarch64__
using CompilerHalf = __fp16;  // g++ 12 knows no _Float16 there
#else
using CompilerHalf = _Float16;
#endif

TEST_CASE("half conversions agree with the compiler's") {
  bool same = true;
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    const float exact = bits_as<CompilerHalf>(static_cast<uint16_t>(bits));
    const float ours = to_float(Half{static_cast<uint16_t>(bits)});
    same &=
        std::isnan(exact) ? std::isnan(ours) : bits_as<uint32_t>(ours) == bits_as<uint32_t>(exact);
  }
  // Every tie, and its neighbours on both sides.
  for (uint64_t tie = 0x1000; tie < (uint64_t{1} << 32); tie += 0x1000) {
    for (const uint64_t bits : {tie - 1, tie, tie + 1}) {
      const float value = bits_as<float>(static_cast<uint32_t>(bits));
      const Half ours = from_float<Half>(value);
      same &= std::isnan(value) ? std::isnan(to_float(ours))
                                : ours.bits == bits_as<uint16_t>(static_cast<CompilerHalf>(value));
    }
  }
  CHECK(same);
}

TEST_CASE("the vector path is chosen, and casts rows of any width as the scalar code does") {
#ifdef __aarch64__
  REQUIRE(cpu::best_instruction_set() == cpu::InstructionSet::neon);
#endif
  cpu::CpuBackend backend(cpu::best_instruction_set());
  const std::vector<int64_t> first_row = {0};
  for (const int64_t width : {1, 7, 8, 9, 23, 0x10000 + 5}) {
    CAPTURE(width);
    std::vector<Half> halves(width), narrowed(width);
    std::vector<float> floats(width);
    for (int64_t i = 0; i < width; ++i) halves[i].bits = 0x3c00 + 37 * i;  // at length, every half
    backend.gather(table_of(halves, width, Element::f16), view_of(first_row),
                   {bytes_of(floats), Element::f32}, {}, {});
    bool same = true;
    const auto compare = [&](float a, float b) {
      same &= std::isnan(a) ? std::isnan(b) : bits_as<uint32_t>(a) == bits_as<uint32_t>(b);
    };
    for (int64_t i = 0; i < width; ++i) {
      compare(floats[i], to_float(halves[i]));
      // Just below a tie, on it, and just above.
      floats[i] =
          bits_as<float>(static_cast<uint32_t>(bits_as<uint32_t>(floats[i]) + 0xfff + i % 3));
    }
    backend.gather(table_of(floats, width, Element::f32), view_of(first_row),
                   {bytes_of(narrowed), Element::f16}, {}, {});
    for (int64_t i = 0; i < width; ++i) {
      compare(to_float(narrowed[i]), to_float(from_float<Half>(floats[i])));
    }
    CHECK(same);
  }
}

TEST_CASE("the portable log and sine are accurate to a few units in the last place") {
  double worst = 0;
  for (const int64_t bits : random_values(100000, int64_t{1} << 32)) {
    const float u = unit_interval(bits >> (bits % 32)), angle = (u - 0.5f) * 3.14159265f;
    worst = std::max(
        worst, std::abs(portable_log(u) - std::log(double{u})) / (1e-7 - std::log(double{u})));
    worst = std::max(worst, std::abs(portable_sin(angle) - std::sin(double{angle})));
  }
  CHECK(worst < 1e-6);
  CHECK(portable_log(unit_interval(~0u)) == 0);
}

TEST_CASE("every backend fills the same normal rows") {
  const NormalRows normal{.seed = 3, .first_row = int64_t{1} << 40, .deviation = 0.5};
  on_each_backend([&](Backend& backend) {
    std::vector<float> rows(700 * 37), expected;
    for (size_t i = 0; i < rows.size(); ++i)
      expected.push_back(normal.value(normal.row_key(i / 37), i % 37));
    backend.fill_normal(table_of(rows, 37, Element::f32), normal, {.threads = 2});
    CHECK(rows == expected);
  });
}
