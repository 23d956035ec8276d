#include <numeric>

#include "backends.hpp"

using namespace wholestore;
using namespace wholestore::test;

TEST_CASE_TEMPLATE("stochastic rounding is exact on average", Narrow, Half, BFloat16) {
  for (const float value : {0.f, 1.f, -2.f, 1.00037f, -300.77f, 0x1.301p-15f, -0x1.7p-26f}) {
    CAPTURE(value);
    double sum = 0;
    for (uint32_t noise = 0; noise < 1 << 16; ++noise) {
      sum += to_float(round_randomly(Narrow{}, value, noise << 16));
    }
    CHECK(sum / (1 << 16) == value);
  }
  for (const uint32_t noise : {0u, ~0u}) {
    CHECK(to_float(round_randomly(Narrow{}, -INFINITY, noise)) == -INFINITY);
    CHECK(std::isnan(to_float(round_randomly(Narrow{}, bits_as<float>(0x7fffffffu), noise))));
  }
}

TEST_CASE("an update sums each group, from both arrays, and touches only its rows") {
  const std::vector<int32_t> order = {1, 0, 2, 4, 3}, starts = {0, 1, 4, 5};
  const std::vector<int64_t> shard_rows = {0, 2, 5}, summary = {3, 0, 0};
  const float sums[6] = {2, 0, 1 + 3 + 5, 0, 0, 4};  // gradient row i holds i + 1
  on_each_backend([&](Backend& backend) {
    for (const Rule rule :
         {Rule::sgd, Rule::momentum, Rule::adagrad, Rule::rowwise_adagrad, Rule::adam}) {
      for (const int64_t width : {1, 6, 132, 1031}) {
        std::vector<float> first, other, weights(6 * width), mean(6 * width), summed(3 * width);
        std::vector<float> squares(rule == Rule::rowwise_adagrad ? 6 : 6 * width);
        std::vector<int32_t> row_steps(6);
        for (int i = 0; i < 5; ++i)
          (i < 2 ? first : other).insert((i < 2 ? first : other).end(), width, i + 1);
        const GradientArray arrays[] = {{first.data(), 2, width}, {other.data(), 3, width}};
        const GradientGroups groups{arrays,        width,          3,  order.data(),
                                    starts.data(), summary.data(), 0.5};
        const Update update{.rule = rule,
                            .learning_rate = 1,
                            .beta1 = 0.5,
                            .beta2 = 0.75,
                            .mean = mean.data(),
                            .squares = squares.data(),
                            .row_steps = rule == Rule::adam ? row_steps.data() : nullptr};
        const TableUpdate tables[] = {{table_of(weights, width, Element::f32), 0, update}};
        with_workspace([&](const Execution& execution) {
          return backend.update_rows(tables, groups, shard_rows.data(), execution);
        });
        backend.sum_gradients(groups, summed.data(), {});

        // The first step of an adaptive rule has the size of the learning rate.
        const bool adapts = rule != Rule::sgd && rule != Rule::momentum;
        bool right = true;
        for (int64_t i = 0; i < 6 * width; ++i) {
          right &= weights[i] == (adapts ? -(sums[i / width] > 0) : -0.5f * sums[i / width]);
        }
        for (int64_t i = 0; i < 3 * width; ++i)
          right &= summed[i] == 0.5f * sums[shard_rows[i / width]];
        CHECK(right);
      }
    }
  });
}

TEST_CASE("sums of many chunks, from many arrays, stay inside their workspace") {
  constexpr int kWidth = 4, kRows = 4 * kGradientChunk;
  const std::vector<int32_t> starts = {0, 1, 2 * kGradientChunk + 2, 3 * kGradientChunk + 2,
                                       kRows - 1};
  const std::vector<int64_t> summary = {4, 0, 0};
  std::vector<int32_t> order(kRows);
  std::iota(order.rbegin(), order.rend(), 0);
  const std::vector<std::vector<float>> rows(kRows / 2, std::vector<float>(2 * kWidth, 1));
  std::vector<GradientArray> arrays;
  for (const std::vector<float>& pair : rows) arrays.push_back({pair.data(), 2, kWidth});
  const GradientGroups groups{arrays, kWidth, kRows, order.data(), starts.data(), summary.data()};
  on_each_backend([&](Backend& backend) {
    std::vector<float> sums(4 * kWidth);
    with_workspace([&](const Execution& execution) {
      return backend.sum_gradients(groups, sums.data(), execution);
    });
    for (int i = 0; i < 4 * kWidth; ++i)
      CHECK(sums[i] == starts[i / kWidth + 1] - starts[i / kWidth]);
  });
}
