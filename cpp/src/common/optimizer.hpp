#pragma once

#include <cmath>

#include "common/gradients.hpp"
#include "common/rounding.hpp"

namespace wholestore {

enum class Rule : int32_t { sgd, momentum, adagrad, rowwise_adagrad, rmsprop, adam };

// What the columns of one row share.
struct RowStep {
  float rate, epsilon;
};

// The numbers of a parameter group, as the user or a scheduler has set them.
struct Settings {
  double learning_rate = 0, rate_decay = 0, weight_decay = 0, epsilon = 0, beta1 = 0, beta2 = 0;
};

// One optimizer step on the rows of a shard. The state arrays have a row for each of its rows.
struct Update {
  Rule rule = Rule::sgd;
  float learning_rate = 0;
  float weight_decay = 0;  // added to the gradient
  float shrink = 0;        // taken off the weight, as in AdamW
  float epsilon = 0;
  bool decoupled = false;       // whether the settings' weight decay is a `shrink`
  double beta1 = 0, beta2 = 0;  // what an average of gradients, and of their squares, keeps

  float* mean = nullptr;         // Adam's first moment, or the momentum
  float* squares = nullptr;      // for row-wise Adagrad, one number a row
  int32_t* row_steps = nullptr;  // where Adam counts steps for each row
  float* row_powers = nullptr;   // or keeps both betas' powers, as WholeGraph does

  // A GPU also writes each group's new row to this slot of its cache, unless that is negative.
  std::byte* cache_rows = nullptr;
  const int32_t* cache_slots = nullptr;

  int64_t step = 0;  // the table's count, with this one
  int64_t first_row = 0;
  const int64_t* row_ids = nullptr;  // as in NormalRows

  // Sets the numbers for `step`, once the rule and the state are set. The powers are the betas' for
  // it.
  WHOLESTORE_HD void apply(const Settings& settings, double power1, double power2) {
    double rate = settings.learning_rate / (1 + (number() - 1) * settings.rate_decay);
    double added = settings.epsilon;
    if (rule == Rule::adam && !has_row_state()) {  // else `begin_row` corrects the bias
      const double root = sqrt(1 - power2);
      rate = rate * root / (1 - power1);
      // SparseAdam adds epsilon before it corrects the bias, and torch's AdamW after.
      if (decoupled) added *= root;
    }
    learning_rate = static_cast<float>(rate);
    epsilon = static_cast<float>(added);
    weight_decay = static_cast<float>(decoupled ? 0 : settings.weight_decay);
    shrink = static_cast<float>(decoupled ? settings.learning_rate * settings.weight_decay : 0);
    beta1 = settings.beta1;
    beta2 = settings.beta2;
  }

  void apply(const Settings& settings) {
    apply(settings, std::pow(settings.beta1, number()), std::pow(settings.beta2, number()));
  }

  // A table that has never had a gradient counts 0, and none of its rows moves.
  WHOLESTORE_HD int64_t number() const { return step < 1 ? 1 : step; }

  WHOLESTORE_HD uint64_t row_key(int64_t row) const {
    return derive(mix(step), row_ids != nullptr ? row_ids[row] : first_row + row);
  }

  WHOLESTORE_HD float decayed(float gradient, float weight) const {
    return weight_decay == 0 ? gradient : gradient + weight_decay * weight;
  }

  // Whether `begin_row` has state to advance, and so must run exactly once for a row.
  WHOLESTORE_HD bool has_row_state() const {
    return rule == Rule::rowwise_adagrad || row_steps != nullptr || row_powers != nullptr;
  }

  // `mean_square` is that of the row's decayed gradient, and only row-wise Adagrad reads it.
  WHOLESTORE_HD RowStep begin_row(int64_t row, float mean_square) const {
    if (rule == Rule::rowwise_adagrad) {
      return {learning_rate / (sqrtf(squares[row] += mean_square) + epsilon), 0};
    }
    if (row_powers != nullptr) {
      const float first = row_powers[2 * row] *= static_cast<float>(beta1);
      const float root = sqrtf(1 - (row_powers[2 * row + 1] *= static_cast<float>(beta2)));
      return {learning_rate * root / (1 - first), epsilon * root};
    }
    if (row_steps == nullptr) return {learning_rate, epsilon};
    const int32_t count = row_steps[row] += row_steps[row] < INT32_MAX;
    const float root = sqrtf(static_cast<float>(1 - power(beta2, count)));
    return {learning_rate * root / static_cast<float>(1 - power(beta1, count)), epsilon * root};
  }

  WHOLESTORE_HD static double power(double base, int64_t exponent) {
    double result = 1;
    for (; exponent > 0 && result > 1e-30; exponent >>= 1) {
      if (exponent & 1) result *= base;
      base = base > 1e-30 ? base * base : 0;  // subnormal numbers are slow
    }
    return result;
  }
};

// What the replays of a CUDA graph read in the GPU's memory, since the host takes no part in them.
struct Replay {
  int64_t* step = nullptr;             // without `settings`, it only follows the update's own
  const Settings* settings = nullptr;  // with them, the update's `step` is what to add to it
};

// One of the tables whose shards are stacked for a step. A shard lies in one address range.
struct TableUpdate {
  TableView shard;
  int64_t first_stacked_row = 0;
  Update update;
  Replay replay = {};
};

// Throws unless the tables hold floats, have at most that width, and come in stacked order.
void check_updates(std::span<const TableUpdate> tables, int64_t width);

WHOLESTORE_HD constexpr bool has_mean(Rule rule) {
  return rule == Rule::momentum || rule == Rule::adam;
}

WHOLESTORE_HD constexpr bool has_squares(Rule rule) {
  return rule == Rule::adagrad || rule == Rule::rmsprop || rule == Rule::adam;
}

// The update of one element, with its constants as floats.
struct ElementRule {
  float keep1, blend1, keep2, blend2, shrink;

  ElementRule() = default;
  WHOLESTORE_HD explicit ElementRule(const Update& update)
      : keep1(update.beta1),
        blend1(1 - update.beta1),
        keep2(update.beta2),
        blend2(1 - update.beta2),
        shrink(update.shrink) {}

  // Advances the element's state, and returns what to add to its weight.
  WHOLESTORE_HD float change(Rule rule, RowStep step, float weight, float gradient, float& mean,
                             float& squares) const {
    float direction = gradient;
    if (rule == Rule::momentum) direction = mean = keep1 * mean + gradient;
    if (rule == Rule::adam) direction = mean = keep1 * mean + blend1 * gradient;
    if (rule == Rule::adagrad) squares += gradient * gradient;
    if (rule == Rule::rmsprop || rule == Rule::adam) {
      squares = keep2 * squares + blend2 * gradient * gradient;
    }
    if (has_squares(rule)) direction /= sqrtf(squares) + step.epsilon;
    return rule == Rule::adam ? -step.rate * direction - shrink * weight : -step.rate * direction;
  }
};

}  // namespace wholestore
