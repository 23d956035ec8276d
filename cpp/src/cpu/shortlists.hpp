#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

namespace wholestore::cpu {

enum class Metric : int32_t { dot, cosine, l2 };

struct ShortlistQueries {
  const float* vectors;  // of length 1 for cosine
  int64_t count, width;
  Metric metric;
  float smallest_norm;  // by which cosine divides
  // For each query, a heap of `size` rows with the worst first. It begins as scores of -infinity.
  int64_t size;
  float* scores;
  int64_t* places;
};

struct Exclusion {
  int64_t query, place;
};

struct ScoredRows {
  const float* vectors;
  int64_t first_place, count;
  const Exclusion* excluded;  // in order of place
  int64_t excluded_count;
};

// Each query's best rows by float32, from one pass that also finds the rows' norms. An l2 score is
// the query's squared norm less the squared distance. Which of equal scores is kept may vary.
class Shortlists {
 public:
  explicit Shortlists(const ShortlistQueries&);

  void add(const ScoredRows&, int threads);

  // Of the rows so far. It is infinite if one is not finite.
  float greatest_norm() const;

 private:
  // Turns a row's products into scores.
  struct Scoring {
    float factor, offset;
  };

  float floor_of(int64_t query) const { return floors_[query].load(std::memory_order_relaxed); }
  Scoring scoring_of(float squared_norm, float& greatest) const;
  template <int kLanes>
  float scan_by_row(const ScoredRows&, int64_t begin, int64_t end);
  template <int kLanes>
  float scan_by_tile(const ScoredRows&, int64_t begin, int64_t end);
  void offer(const ScoredRows&, int64_t row, int64_t query, float score);

  ShortlistQueries queries_;
  std::vector<float> panels_;               // the queries, transposed in groups
  std::vector<std::atomic<float>> floors_;  // each heap's worst score
  std::vector<std::mutex> heap_locks_;
  std::mutex norm_lock_;
  float greatest_squared_norm_ = 0;
};

}  // namespace wholestore::cpu
