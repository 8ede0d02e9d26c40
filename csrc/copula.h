// The copula loss and its gradient, as fundusfast/reference/copula.py specifies them.
#pragma once

#include "ndtr.h"

namespace fundusfast {
namespace {

constexpr double kTolerance = 1e-5;  // of gamma's symmetry and diagonal, as in the reference

// A patient in each lane. The arrays lie in the worker's scratch space, so the number of labels has no limit.
struct Patients {
  const CopulaJob& job;
  Rows rows;
  int64_t labels;
  Real* covariance;  // of the latent vector, given the labels dealt with so far; the lower triangle only
  Real* score;       // its conditional mean
  Real* adjoint;     // d loss / d score
  Real* chain;       // d score / d prediction; 0 marks a label that was not measured

  FF_SHARED Real& cov(int64_t i, int64_t j) const { return covariance[i * labels + j]; }

  FF_SHARED void reset() const {
    for (int64_t i = 0; i < labels; ++i) {
      for (int64_t j = 0; j <= i; ++j) cov(i, j) = all_lanes((element(job.gamma, i, j) + element(job.gamma, j, i)) / 2);
      score[i] = adjoint[i] = chain[i] = Real{};
    }
  }

  // Conditions the later labels on label i, where it is seen. Its column then holds their slopes on it.
  FF_SHARED void eliminate(int64_t i, Mask seen) const {
    const Real precision = seen ? 1 / cov(i, i) : 0.0;
    for (int64_t j = labels - 1; j > i; --j) {
      const Real slope = cov(j, i) * precision;
      for (int64_t k = i + 1; k <= j; ++k) cov(j, k) -= slope * cov(k, i);
      cov(j, i) = slope;
    }
  }

  // Whether sigma is positive, and gamma a positive definite correlation matrix.
  FF_SHARED bool parameters_are_valid() const {
    reset();
    bool valid = true;
    for (int64_t i = 0; i < labels; ++i) {
      if (i < job.continuous) valid &= element(job.sigma, i) > 0 && element(job.sigma, i) < INFINITY;
      for (int64_t j = 0; j <= i; ++j)
        valid &= ::fabs(element(job.gamma, i, j) - (i == j ? 1 : element(job.gamma, j, i))) <= kTolerance;
      valid &= any(cov(i, i) > 0);
      eliminate(i, cov(i, i) > 0);
    }
    return valid;
  }

  // The continuous labels' loss: each given those before it.
  FF_SHARED Real continuous_loss() const {
    Real loss = {};
    for (int64_t i = 0; i < job.continuous; ++i) {
      const double sigma = element(job.sigma, i);
      const Real y = rows.load(job.y_continuous, i), residual = y - rows.load(job.mean, i), variance = cov(i, i);
      const Mask seen = y == y;
      const Real surprise = seen ? nan_if_infinite(residual) / sigma - score[i] : 0.0;
      loss += seen ? log(sigma * sqrt(variance)) + kLogSqrt2Pi + square(surprise) / (2 * variance) : 0.0;
      adjoint[i] = -surprise / variance;
      chain[i] = seen ? all_lanes(1 / sigma) : 0.0;
      eliminate(i, seen);
      for (int64_t j = i + 1; j < labels; ++j) score[j] += cov(j, i) * surprise;
    }
    return loss;
  }

  // The binary labels' loss, given the continuous ones: exact for one or two, by their pairs for more.
  FF_SHARED Real binary_loss() const {
    Real count = {}, loss = {};
    for (int64_t j = job.continuous; j < labels; ++j) {
      const Real y = rows.load(job.y_binary, j - job.continuous);
      const Mask seen = y == y;
      const Probit probit = probit_of_logit(seen ? rows.load(job.logit, j - job.continuous) : 0.0);
      cov(j, j) = (y == 0 ? all_lanes(-1) : 1.0) / sqrt(cov(j, j));  // from here on, +-1 / standard deviation
      score[j] = cov(j, j) * (probit.value + score[j]);
      chain[j] = seen ? probit.slope : 0.0;
      count += seen ? all_lanes(1) : 0.0;
      loss += seen && y != 0 && y != 1 ? all_lanes(NAN) : 0.0;
    }
    const Real share = 1 / at_least(count - 1, 1.0);
    for (int64_t j = job.continuous; j < labels; ++j) {
      if (const Mask alone = chain[j] != 0 && count == 1; any(alone)) {
        const Normal single = normal(score[j]);
        loss -= alone ? log(single.scaled) - single.decay : 0.0;
        adjoint[j] -= alone ? cov(j, j) * single.density / single.scaled : 0.0;
      }
      for (int64_t k = job.continuous; k < j; ++k) {
        const Mask both = chain[j] != 0 && chain[k] != 0;
        if (!any(both)) continue;
        const LogNdtr2 pair = log_ndtr2(score[j], score[k], cov(j, j) * cov(k, k) * cov(j, k));
        loss -= both ? share * pair.value : 0.0;
        adjoint[j] -= both ? share * cov(j, j) * pair.d_h : 0.0;
        adjoint[k] -= both ? share * cov(k, k) * pair.d_k : 0.0;
      }
    }
    return loss;
  }
};

// Needs (labels + 3) * labels Reals of scratch space.
FF_SHARED void compute(const CopulaJob& job, Rows rows, Real* scratch) {
  const int64_t labels = job.continuous + job.binary;
  const Patients p{job, rows, labels, scratch + 3 * labels, scratch, scratch + labels, scratch + 2 * labels};
  Real loss = all_lanes(p.parameters_are_valid() ? 0 : NAN);
  p.reset();
  loss += p.continuous_loss();
  loss += p.binary_loss();
  rows.store(job.losses, 0, loss);
  // Back through the conditioning, last label first: label i moved each later score by slope * surprise.
  for (int64_t i = labels - 1; i >= 0; --i) {
    if (i < job.continuous)
      for (int64_t j = i + 1; j < labels; ++j) p.adjoint[i] -= p.adjoint[j] * p.cov(j, i);
    rows.store(job.gradient, i, loss == loss ? job.weight * p.adjoint[i] * p.chain[i] : loss);
  }
}

// By one thread, once every row is done. The order is fixed, so the total repeats exactly.
FF_SHARED void finish(const CopulaJob& job) {
  if (!job.total.data) return;
  double total = 0;
  for (int64_t row = 0; row < job.count; ++row) total += element(job.losses, row);
  set_element(job.total, 0, 0, job.weight * total);
}

}  // namespace
}  // namespace fundusfast
