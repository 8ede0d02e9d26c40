// The CPU loop, compiled once for each instruction set with its FF_LANES.
#include "copula.h"

namespace fundusfast {

template <int Lanes, typename Job>
void run_share(const Job& job, Workers workers, int64_t worker) {
  const int64_t groups = (job.count + Lanes - 1) / Lanes;
  Real* scratch = reinterpret_cast<Real*>(workers.scratch) + worker * workers.scratch_size;
  for (int64_t group = groups * worker / workers.count; group < groups * (worker + 1) / workers.count; ++group) {
    const int64_t first = group * Lanes, left = job.count - first;
    compute(job, Rows{first, left < Lanes ? left : Lanes}, scratch);
  }
}

template void run_share<kLanes>(const NdtrJob&, Workers, int64_t);
template void run_share<kLanes>(const CopulaJob&, Workers, int64_t);

}  // namespace fundusfast
