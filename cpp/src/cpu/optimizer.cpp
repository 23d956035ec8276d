#include "common/error.hpp"
#include "cpu/backend.hpp"
#include "cpu/prefetch.hpp"
#include "cpu/row_access.hpp"

namespace wholestore::cpu {
namespace {

constexpr int64_t kColumns = 1024;  // at a time, so that a sum stays in the first-level cache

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
  Summer(const GradientGroups& groups, const GradientRows& rows, int64_t width, int64_t end)
      : rows_(rows),
        starts_(groups.starts),
        width_(width),
        last_place_(groups.starts[end] - 1),
        ahead_(lookahead(width * 4, 1)) {}

  // The unscaled sum of up to kColumns columns: in `buffer`, or in place if there is nothing to
  // add.
  const float* sum(int64_t group, int64_t column, int64_t count, float* __restrict buffer) const {
    const int64_t first = starts_[group], end = starts_[group + 1];
    const float* sums = sum_chunk(first, end, column, count, buffer);
    for (int64_t place = first + kGradientChunk; place < end; place += kGradientChunk) {
      alignas(kCacheLine) float spare[kColumns];
      const float* __restrict term = sum_chunk(place, end, column, count, spare);
      for (int64_t i = 0; i < count; ++i) buffer[i] += term[i];
    }
    return sums;
  }

 private:
  const float* sum_chunk(int64_t first, int64_t end, int64_t column, int64_t count,
                         float* __restrict buffer) const {
    if (rows_.weighted()) return sum_terms(first, end, column, count, buffer);
    const float* __restrict head = row(first, column);
    if (end - first == 1) return head;
    const float* __restrict second = row(first + 1, column);
    for (int64_t i = 0; i < count; ++i) buffer[i] = head[i] + second[i];
    for (int64_t place = first + 2; place < std::min(end, first + kGradientChunk); ++place) {
      const float* __restrict term = row(place, column);
      for (int64_t i = 0; i < count; ++i) buffer[i] += term[i];
    }
    return buffer;
  }

  const float* sum_terms(int64_t first, int64_t end, int64_t column, int64_t count,
                         float* __restrict buffer) const {
    for (int64_t place = first; place < std::min(end, first + kGradientChunk); ++place) {
      prefetch_floats(rows_.term(std::min(place + ahead_, last_place_)).row + column, width_);
      const GradientTerm term = rows_.term(place);
      for (int64_t i = 0; i < count; ++i) {
        buffer[i] = place == first ? term[column + i] : buffer[i] + term[column + i];
      }
    }
    return buffer;
  }

  const float* row(int64_t place, int64_t column) const {
    prefetch_floats(rows_[std::min(place + ahead_, last_place_)] + column, width_);
    return rows_[place] + column;
  }

  const GradientRows rows_;
  const int32_t* starts_;
  int64_t width_, last_place_, ahead_;
};

void check_route(const GradientGroups& groups) {
  if (!groups.has_bad_id()) return;
  throw_bad_id(groups.summary[Route::kBadId], groups.summary[Route::kHasBadId] - 1);
}

// Gradient rows, and the workspace to list them.
class ListedRows : public GradientRows {
 public:
  ListedRows(const GradientGroups& groups, Workspace& workspace)
      : GradientRows(groups, workspace),
        firsts_(workspace.take<int64_t>(needs_list() ? groups.arrays.size() : 0)) {}

  void list_all(const GradientGroups& groups, const Execution& execution) const {
    if (!needs_list()) return;
    const int64_t count = groups.arrays.size();
    for (int64_t i = 0, first = 0; i < count; first += groups.arrays[i++].count) firsts_[i] = first;
    parallel_for(execution.threads, groups.places(), 1 << 15, [&](int64_t begin, int64_t end) {
      const GradientRows rows = *this;
      GradientArray array;
      for (int64_t place = begin, first = 0; place < end; ++place) {
        const int64_t position = groups.order[place];
        if (static_cast<uint64_t>(position - first) >= static_cast<uint64_t>(array.count)) {
          const int64_t index = last_not_above(firsts_, count, position);
          array = groups.arrays[index];
          first = firsts_[index];
        }
        rows.list(place, array.term(position - first));
      }
    });
  }

 private:
  int64_t* firsts_;  // the position of each array's first id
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

int64_t rows_ahead(Rule rule, int64_t width) {
  return lookahead(width * 4, 1 + has_mean(rule) + has_squares(rule));
}

// A row and its state. Where the rule is a constant, the compiler drops what that has not.
[[gnu::always_inline]] inline void prefetch_update(Rule rule, const TableView& shard,
                                                   const Update& update, int64_t width,
                                                   int64_t row) {
  prefetch_row(shard.row(row), shard.row_bytes);
  if (has_mean(rule)) prefetch_floats(update.mean + row * width, width);
  if (has_squares(rule)) prefetch_floats(update.squares + row * width, width);
  if (rule == Rule::rowwise_adagrad) prefetch_line(update.squares + row);
  if (update.row_steps != nullptr) prefetch_line(update.row_steps + row);
  if (update.row_powers != nullptr) prefetch_line(update.row_powers + 2 * row);
}

// Goes through the tables, and finds which of some groups each has.
struct TableCursor {
  const TableUpdate* table;
  const int64_t* shard_rows;
  int64_t past, end;  // of the last table's groups, and of all
  int64_t first = 0;

  const TableUpdate& next() {
    const auto first_from = [&](int64_t row) {
      return past + count_below(shard_rows + past, end - past, row);
    };
    first = first_from(table->first_stacked_row);
    past = first_from(table->first_stacked_row + table->shard.rows);
    return *table++;
  }
};

template <Rule kRule, class Weight>
void update_range(const TableUpdate& table, const GradientGroups groups, const GradientRows& rows,
                  const int64_t* shard_rows, int64_t begin, int64_t end) {
  const TableView shard = table.shard;
  const Update update = table.update;
  const int64_t first_stacked_row = table.first_stacked_row;
  const int64_t width = shard.width();
  const int64_t ahead = rows_ahead(kRule, width);
  const ElementRule rule(update);
  const Summer summer(groups, rows, width, end);
  alignas(kCacheLine) float buffer[kColumns];

  for (int64_t group = begin; group < end; ++group) {
    const int64_t coming = shard_rows[std::min(group + ahead, end - 1)] - first_stacked_row;
    prefetch_update(kRule, shard, update, width, coming);

    const int64_t row = shard_rows[group] - first_stacked_row;
    Weight* weights = reinterpret_cast<Weight*>(shard.row(row));
    const float* sums = nullptr;
    const auto gradient = [&](int64_t column, int64_t i) {
      return update.decayed(groups.scale * sums[i], to_float(weights[column + i]));
    };
    float total = 0;
    for (int64_t column = 0; kRule == Rule::rowwise_adagrad && column < width; column += kColumns) {
      const int64_t count = std::min(kColumns, width - column);
      sums = summer.sum(group, column, count, buffer);
      total += sum_of_squares(count, [&](int64_t i) { return gradient(column, i); });
    }
    const RowStep step = update.begin_row(row, total / width);
    const uint64_t key = update.row_key(row);

    for (int64_t column = 0; column < width; column += kColumns) {
      const auto count = static_cast<int32_t>(std::min(kColumns, width - column));
      if (sums == nullptr || width > kColumns) sums = summer.sum(group, column, count, buffer);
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

template <class... Arguments>
void update_table(InstructionSet instructions, const TableUpdate& table,
                  const Arguments&... arguments) {
  using enum Rule;
  with_float_type(table.shard.element, [&]<class Weight>(Weight) {
    with_rule_among<sgd, momentum, adagrad, rowwise_adagrad, rmsprop, adam>(
        table.update.rule, [&](auto rule) {
          with_instruction_set(instructions, [&](auto) {
            update_range<decltype(rule)::value, Weight>(table, arguments...);
          });
        });
  });
}

}  // namespace

size_t CpuBackend::sum_gradients(const GradientGroups& groups, float* out,
                                 const Execution& execution) {
  check_route(groups);
  if (groups.width == 0) return kDone;
  Workspace workspace(execution);
  const ListedRows rows(groups, workspace);
  if (!workspace.fits()) return workspace.needed();
  rows.list_all(groups, execution);

  const auto sum_range = [=](auto, int64_t begin, int64_t end) {
    const Summer summer(groups, rows, groups.width, end);
    for (int64_t group = begin; group < end; ++group) {
      for (int64_t column = 0; column < groups.width; column += kColumns) {
        const int64_t count = std::min(kColumns, groups.width - column);
        float* part = out + group * groups.width + column;
        const float* sums = summer.sum(group, column, count, part);
#pragma GCC ivdep
        for (int64_t i = 0; i < count; ++i) part[i] = groups.scale * sums[i];
      }
    }
  };
  for_ranges(execution, groups.count(), rows_per_task(groups.width * 4), sum_range);
  return kDone;
}

size_t CpuBackend::update_rows(std::span<const TableUpdate> tables, const GradientGroups& groups,
                               const int64_t* shard_rows, const Execution& execution) {
  Workspace workspace(execution);
  const ListedRows listed(groups, workspace);
  if (!workspace.fits()) return workspace.needed();
  if (groups.summary == nullptr) return kDone;
  check_updates(tables, groups.width);
  check_route(groups);
  if (groups.width == 0) return kDone;
  listed.list_all(groups, execution);
  const GradientRows& rows = listed;

  // Threads share out the groups of all tables, so that many small tables keep them busy too.
  const auto update_groups = [&](int64_t begin, int64_t end) {
    const TableUpdate* last = tables.data() + tables.size();
    for (TableCursor now{tables.data(), shard_rows, begin, end}, ahead = now; now.table != last;) {
      const TableUpdate& table = now.next();
      // In a small batch most rows are among their table's first, which its own loop cannot
      // prefetch.
      while (ahead.table != last && ahead.past < std::min(now.past + 8, end)) {
        const auto& [shard, first_row, update, _] = ahead.next();
        const int64_t width = shard.width();
        const int64_t stop = std::min(ahead.past, ahead.first + rows_ahead(update.rule, width));
        for (int64_t group = ahead.first; group < stop; ++group) {
          prefetch_update(update.rule, shard, update, width, shard_rows[group] - first_row);
        }
      }
      if (now.first == now.past) continue;
      update_table(instructions_, table, groups, rows, shard_rows, now.first, now.past);
    }
  };
  parallel_for(execution.threads, groups.count(), rows_per_task(groups.width * 8), update_groups);
  return kDone;
}

}  // namespace wholestore::cpu
