// What one CPU iteration or one CUDA thread does. Arrays are contiguous; T is float or double,
// and all arithmetic is in double.
#pragma once

#include <cstdint>

#include "normal.h"

namespace fundusfast {

// Reads point i of h, k and rho. Writes its value, and its gradient to three rows of `count` entries.
template <typename T>
struct LogNdtr2Task {
  int64_t count;
  const T *h, *k, *rho;
  T *value, *gradient;

  FF_SHARED void operator()(int64_t i) const {
    const LogNdtr2 result = log_ndtr2(h[i], k[i], rho[i]);
    value[i] = static_cast<T>(result.value);
    gradient[i] = static_cast<T>(result.d_h);
    gradient[count + i] = static_cast<T>(result.d_k);
    gradient[2 * count + i] = static_cast<T>(result.d_rho);
  }
};

// Reads patient n's predictions and labels (NaN: not measured). Writes the loss, and its gradient with
// respect to the means and then the logits. Specified by fundusfast/reference/copula.py.
template <typename T>
struct CopulaTask {
  int64_t count, continuous, binary;
  const T *mean, *logit, *y_continuous, *y_binary;
  const double *sigma, *gamma;
  T *loss, *gradient;
  double* workspace;  // (count, labels + 3, labels), so that the number of labels has no limit

  FF_SHARED void operator()(int64_t n) const {
    const int64_t labels = continuous + binary;
    double* cov = workspace + n * (labels + 3) * labels;  // only the lower triangle is kept
    double* score = cov + labels * labels;
    double* adjoint = score + labels;  // d loss / d (the label's conditional mean)
    double* chain = adjoint + labels;  // d score / d prediction; 0 marks a label that was not measured
    for (int64_t i = 0; i < labels; ++i) {
      for (int64_t j = 0; j <= i; ++j) cov[i * labels + j] = gamma[i * labels + j];
      score[i] = adjoint[i] = chain[i] = 0;
    }

    double total = condition(n, cov, score, adjoint, chain);
    total += orthants(n, cov, score, adjoint, chain);

    // Back through the conditioning, last label first: label i moved each later mean by slope * surprise.
    for (int64_t i = continuous - 1; i >= 0; --i) {
      if (chain[i] == 0) continue;
      for (int64_t j = i + 1; j < labels; ++j)
        adjoint[i] -= adjoint[j] * cov[j * labels + i] / cov[i * labels + i];
    }
    loss[n] = static_cast<T>(total);
    for (int64_t i = 0; i < labels; ++i)
      gradient[n * labels + i] = static_cast<T>(total == total ? adjoint[i] * chain[i] : total);
  }

  // Conditions on one measured continuous label after another. Leaves the binary labels' conditional
  // means in `score` and their covariance in `cov`; returns the continuous labels' loss.
  FF_SHARED double condition(int64_t n, double* cov, double* score, double* adjoint, double* chain) const {
    const int64_t labels = continuous + binary;
    double total = 0;
    for (int64_t i = 0; i < continuous; ++i) {
      const double y = y_continuous[n * continuous + i];
      if (y != y) continue;
      const double surprise = (y - mean[n * continuous + i]) / sigma[i] - score[i];
      const double variance = cov[i * labels + i];
      total += log(sigma[i]) + log(variance) / 2 + surprise * surprise / (2 * variance) + kLogSqrt2Pi;
      adjoint[i] = -surprise / variance;
      chain[i] = 1 / sigma[i];
      for (int64_t j = i + 1; j < labels; ++j) {
        const double slope = cov[j * labels + i] / variance;
        score[j] += slope * surprise;
        for (int64_t k = i + 1; k <= j; ++k) cov[j * labels + k] -= slope * cov[k * labels + i];
      }
    }
    return total;
  }

  // The binary labels' loss: exact for one or two, the mean over each label's pairs for more.
  FF_SHARED double orthants(int64_t n, double* cov, double* score, double* adjoint, double* chain) const {
    const int64_t labels = continuous + binary;
    int64_t seen = 0;
    for (int64_t j = continuous; j < labels; ++j) {
      const double y = y_binary[n * binary + j - continuous];
      if (y != y) continue;
      if (y != 0 && y != 1) return NAN;
      const Probit probit = probit_of_logit(logit[n * binary + j - continuous]);
      double& sign = cov[j * labels + j];  // from here on, the diagonal holds +-1 / standard deviation
      sign = (2 * y - 1) / sqrt(sign);
      score[j] = sign * (probit.value + score[j]);
      chain[j] = probit.slope;
      ++seen;
    }
    double total = 0;
    for (int64_t j = continuous; j < labels; ++j) {
      if (chain[j] == 0) continue;
      const double sign_j = cov[j * labels + j];
      if (seen == 1) {
        const double value = log_ndtr(score[j]);
        adjoint[j] = -sign_j * exp(log_phi(score[j]) - value);
        return -value;
      }
      for (int64_t k = continuous; k < j; ++k) {
        if (chain[k] == 0) continue;
        const double sign_k = cov[k * labels + k];
        const LogNdtr2 pair = log_ndtr2(score[j], score[k], sign_j * sign_k * cov[j * labels + k]);
        total -= pair.value / (seen - 1);
        adjoint[j] -= sign_j * pair.d_h / (seen - 1);
        adjoint[k] -= sign_k * pair.d_k / (seen - 1);
      }
    }
    return total;
  }
};

}  // namespace fundusfast
