#pragma once

#include "common/backend.hpp"
#include "cpu/simd.hpp"
#include "cpu/thread_pool.hpp"

namespace wholestore::cpu {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(InstructionSet instructions) : instructions_(instructions) {}

  void gather(const TableView&, IdView, DenseRows, Skips, const Execution&) override;
  void gather_decoded(const CodedTable&, IdView, float*, bool, const Execution&) override;
  void pack_bags(std::span<const FeatureBags>, const PackedArrays&, const Execution&) override;
  void label_ids(const PackedBags&, const IdLabels&, const Execution&) override;
  void pool(const PooledLookup&, std::span<const Feature>, const Execution&) override;
  size_t scatter(const TableView&, IdView, DenseRows, bool, const Execution&) override;
  size_t scatter_add(const TableView&, IdView, const std::byte*, const Execution&) override;
  size_t route(const Routing&, IdView, Skips, const Route&, const Execution&) override;
  void stack_ids(std::span<const StackedLookup>, int64_t*, const Execution&) override;
  void stack_labelled_ids(const LabelledIds&, int64_t*, const Execution&) override;
  void fill_normal(const TableView&, NormalRows, const Execution&) override;
  void find_keys(const KeyFinding&, const Execution&) override;
  void index_keys(const KeyIndex&, std::span<const int64_t>, int64_t, const Execution&) override;
  void list_keys(const KeyListing&, const Execution&) override;
  size_t survey_keys(const KeySurvey&, const Execution&) override;
  size_t change_keys(const KeyChange&, const Execution&) override;
  size_t number_keys(const KeyNumbering&, const Execution&) override;
  void probe_cache(const CacheView&, const CacheProbe&, const Execution&) override;
  void fill_cache(const CacheView&, const CacheProbe&, const std::byte*, int,
                  const Execution&) override;
  void age_cache(const CacheView&, Ageing, const Execution&) override;
  size_t sum_gradients(const GradientGroups&, float*, const Execution&) override;
  size_t update_rows(std::span<const TableUpdate>, const GradientGroups&, const int64_t*,
                     const Execution&) override;
  size_t draw(const Frontier&, const Picks&, const Execution&) override;
  size_t sample(const SampleJob&, const Execution&) override;
  size_t address(const Addressing&, const Execution&) override;
  size_t relabel(const NodeList&, const Arrivals&, int64_t*, const Execution&) override;
  size_t induce(const NodeSets&, const InducedEdges&, const Execution&) override;
  void walk(const Walks&, const Execution&) override;

 private:
  // Calls body(simd, begin, end) on ranges of [0, count), with the chosen instruction set.
  template <class Body>
  void for_ranges(const Execution& execution, int64_t count, int64_t grain, Body&& body) const {
    parallel_for(execution.threads, count, grain, [&](int64_t begin, int64_t end) {
      with_instruction_set(instructions_, [&](auto simd) { body(simd, begin, end); });
    });
  }

  InstructionSet instructions_;
};

}  // namespace wholestore::cpu
