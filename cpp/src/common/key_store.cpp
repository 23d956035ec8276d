#include "common/key_store.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

namespace wholestore {

void share_out(int64_t total, std::span<const int64_t> limits, std::span<int64_t> shares) {
  const int64_t sum = std::max<int64_t>(1, std::reduce(limits.begin(), limits.end()));
  int64_t left = total;
  for (size_t i = 0; i < limits.size(); ++i) {
    left -= shares[i] = static_cast<int64_t>(static_cast<__int128>(total) * limits[i] / sum);
  }
  if (left == 0) return;
  std::vector<size_t> order(limits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](size_t i) {
    return static_cast<__int128>(total) * limits[i] % sum;
  });
  for (int64_t i = 0; i < left; ++i) ++shares[order[i]];
}

}  // namespace wholestore
