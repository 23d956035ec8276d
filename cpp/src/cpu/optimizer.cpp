#include "cpu/backend.hpp"
#include "cpu/prefetch.hpp"
#include "cpu/row_access.hpp"

namespace wholestore::cpu {
namespace {

constexpr int64_t kChunk = 1024;  // columns at a time, so that a sum stays in the first-level cache

// How many rows ahead to prefetch, where each step reads `arrays` rows of that size.
int64_t lookahead(int64_t row_bytes, int64_t arrays) {
  return std::clamp<int64_t>(4096 / (row_bytes * arrays), 2, 16);
}

void prefetch_floats(const float* row, int64_t width) {
  prefetch_row(reinterpret_cast<const std::byte*>(row), width * sizeof(float));
}

// Sums the groups of one thread's range, which it takes in order.
class Summer {
 public:
  Summer(const GradientGroups& groups, int64_t end)
      : groups_(groups),
        last_place_(groups.starts[end] - 1),
        ahead_(lookahead(groups.width * 4, 1)) {}

  // The unscaled sum of some columns: in `buffer`, or in place if there is nothing to add.
  const float* sum(int64_t group, int64_t column, int64_t count, float* __restrict buffer) const {
    const int64_t first = groups_.starts[group], end = groups_.starts[group + 1];
    const float* __restrict head = row(first, column);
    if (end - first == 1) return head;
    const float* __restrict second = row(first + 1, column);
    for (int64_t i = 0; i < count; ++i) buffer[i] = head[i] + second[i];
    for (int64_t place = first + 2; place < end; ++place) {
      const float* __restrict term = row(place, column);
      for (int64_t i = 0; i < count; ++i) buffer[i] += term[i];
    }
    return buffer;
  }

 private:
  const float* row(int64_t place, int64_t column) const {
    prefetch_floats(groups_.row(std::min(place + ahead_, last_place_)) + column, groups_.width);
    return groups_.row(place) + column;
  }

  const GradientGroups groups_;
  int64_t last_place_, ahead_;
};

// In sixteen lanes, since the compiler may not reorder a sum to vectorise it.
template <class Term>
float sum_of_squares(int64_t count, Term&& term) {
  constexpr int kLanes = 16;
  float lanes[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
#pragma GCC unroll 1
    for (int k = 0; k < kLanes; ++k) lanes[k] += term(i + k) * term(i + k);
  }
  for (; i < count; ++i) lanes[i % kLanes] += term(i) * term(i);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int k = 0; k < half; ++k) lanes[k] += lanes[k + half];
  }
  return lanes[0];
}

template <Rule kRule, class Weight>
void update_range(const TableView shard, const GradientGroups groups, const Update update,
                  int64_t begin, int64_t end) {
  const int64_t width = groups.width;
  const int64_t ahead = lookahead(width * 4, 1 + has_mean(kRule) + has_squares(kRule));
  const ElementRule rule(update);
  const Summer summer(groups, end);
  alignas(kCacheLine) float buffer[kChunk];

  for (int64_t group = begin; group < end; ++group) {
    const int64_t coming = update.shard_rows[std::min(group + ahead, end - 1)];
    prefetch_row(shard.row(coming), shard.row_bytes);
    if (has_mean(kRule)) prefetch_floats(update.mean + coming * width, width);
    if (has_squares(kRule)) prefetch_floats(update.squares + coming * width, width);
    if (kRule == Rule::rowwise_adagrad) prefetch_line(update.squares + coming);
    if (update.row_steps != nullptr) prefetch_line(update.row_steps + coming);
    if (update.row_powers != nullptr) prefetch_line(update.row_powers + 2 * coming);

    const int64_t row = update.shard_rows[group];
    Weight* weights = reinterpret_cast<Weight*>(shard.row(row));
    const float* sums = nullptr;
    const auto gradient = [&](int64_t column, int64_t i) {
      return update.decayed(groups.scale * sums[i], to_float(weights[column + i]));
    };
    float total = 0;
    for (int64_t column = 0; kRule == Rule::rowwise_adagrad && column < width; column += kChunk) {
      const int64_t count = std::min(kChunk, width - column);
      sums = summer.sum(group, column, count, buffer);
      total += sum_of_squares(count, [&](int64_t i) { return gradient(column, i); });
    }
    const RowStep step = update.begin_row(row, total / width);
    const uint64_t key = update.row_key(row);

    for (int64_t column = 0; column < width; column += kChunk) {
      const auto count = static_cast<int32_t>(std::min(kChunk, width - column));
      if (sums == nullptr || width > kChunk) sums = summer.sum(group, column, count, buffer);
      const int64_t at = row * width + column;
#pragma GCC ivdep
      for (int32_t i = 0; i < count; ++i) {
        float mean = has_mean(kRule) ? update.mean[at + i] : 0;
        float squares = has_squares(kRule) ? update.squares[at + i] : 0;
        Weight& weight = weights[column + i];
        const float change =
            rule.change(kRule, step, to_float(weight), gradient(column, i), mean, squares);
        weight = moved_by(weight, change, key, static_cast<uint32_t>(column) + i);
        if (has_mean(kRule)) update.mean[at + i] = mean;
        if (has_squares(kRule)) update.squares[at + i] = squares;
      }
    }
  }
}

template <Rule... kRules, class Body>
void with_rule_among(Rule rule, Body&& body) {
  ((rule == kRules ? body(std::integral_constant<Rule, kRules>{}) : void()), ...);
}

}  // namespace

void CpuBackend::sum_gradients(const GradientGroups& groups, float* out,
                               const Execution& execution) {
  if (groups.width == 0) return;
  for_ranges(execution, groups.count, rows_per_task(groups.width * 4),
             [=](auto, int64_t begin, int64_t end) {
               const Summer summer(groups, end);
               for (int64_t group = begin; group < end; ++group) {
                 float* row = out + group * groups.width;
                 const float* sums = summer.sum(group, 0, groups.width, row);
#pragma GCC ivdep
                 for (int64_t i = 0; i < groups.width; ++i) row[i] = groups.scale * sums[i];
               }
             });
}

void CpuBackend::update_rows(const TableView& shard, const GradientGroups& groups,
                             const Update& update, const Execution& execution) {
  if (groups.width == 0) return;
  using enum Rule;
  with_float_type(shard.element, [&]<class Weight>(Weight) {
    with_rule_among<sgd, momentum, adagrad, rowwise_adagrad, rmsprop, adam>(
        update.rule, [&](auto rule) {
          for_ranges(execution, groups.count, rows_per_task(groups.width * 8),
                     [&](auto, int64_t begin, int64_t end) {
                       update_range<decltype(rule)::value, Weight>(shard, groups, update, begin,
                                                                   end);
                     });
        });
  });
}

}  // namespace wholestore::cpu
