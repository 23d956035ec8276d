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
  const std::vector<int64_t> shard_rows = {0, 2, 5};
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
        const GradientGroups groups{
            3, width, order.data(), starts.data(), first.data(), other.data(), 2, 0.5};
        const Update update{.rule = rule,
                            .learning_rate = 1,
                            .beta1 = 0.5,
                            .beta2 = 0.75,
                            .mean = mean.data(),
                            .squares = squares.data(),
                            .row_steps = rule == Rule::adam ? row_steps.data() : nullptr,
                            .shard_rows = shard_rows.data()};
        backend.update_rows(table_of(weights, width, Element::f32), groups, update, {});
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
