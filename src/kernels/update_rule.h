#pragma once

// The optimizers' arithmetic on one element. This header needs no library, so any device's kernel can use
// it.

#include <cmath>

#include <cstdint>

#include "kernels/any_device.h"
#include "kernels/dtype.h"

namespace lockstep::kernels {

/// A method's value is the number of moments that it keeps for each weight.
enum class Method { Sgd = 0, Momentum = 1, Adam = 2, AmsGrad = 3 };

inline constexpr int kMaxMoments = 3;

/// One step of an optimizer, with its options and step count folded into coefficients.
template <class T>
struct UpdateRule {
  /// Multiplies the summed gradient: averaging, clipping, and the sign for `maximize`.
  T scale = 1;
  /// Weight decay that joins the gradient, and the factor of decay that bypasses it.
  T l2 = 0, shrink = 1;
  /// Each moment becomes keep * moment + gain * news.
  T keep1 = 0, gain1 = 1, keep2 = 0, gain2 = 1;
  /// Momentum's direction is of_gradient * gradient + of_moment * moment.
  T of_gradient = 0, of_moment = 1;
  /// Adam divides by sqrt(second moment) * unbias + eps.
  T unbias = 1, eps = 0;
  T step_size = 0;

  template <class U>
  LOCKSTEP_ELEMENTWISE UpdateRule<U> as() const {
    return {U(scale), U(l2),          U(shrink),    U(keep1),  U(gain1), U(keep2),
            U(gain2), U(of_gradient), U(of_moment), U(unbias), U(eps),   U(step_size)};
  }

  /// Returns the new weight, and advances element `i` of the moments that `method` keeps.
  template <Method method, class Index>
  LOCKSTEP_ELEMENTWISE T apply(T weight, T gradient_sum, T* first, T* second, T* peak, Index i) const {
    const T gradient = gradient_sum * scale + l2 * weight;
    T direction = gradient;
    if constexpr (method != Method::Sgd) direction = first[i] = keep1 * first[i] + gain1 * gradient;
    if constexpr (method == Method::Momentum) direction = of_gradient * gradient + of_moment * direction;
    if constexpr (method >= Method::Adam) {
      T variance = second[i] = keep2 * second[i] + gain2 * gradient * gradient;
      if constexpr (method == Method::AmsGrad) variance = peak[i] = peak[i] > variance ? peak[i] : variance;
      direction /= sqrt_of(variance) * unbias + eps;
    }
    return weight * shrink - step_size * direction;
  }

 private:
  LOCKSTEP_ELEMENTWISE static float sqrt_of(float x) { return ::sqrtf(x); }
  LOCKSTEP_ELEMENTWISE static double sqrt_of(double x) { return ::sqrt(x); }
};

/// The update of a range of one parameter on a GPU.
struct UpdateJob {
  UpdateRule<double> rule;
  const void *gradients, *weights;
  void* target;
  void* moments[kMaxMoments];
  int64_t count;
  Method method;
  DType dtype;

  /// `Stored` is the type of `dtype`, and `T` that of the moments, in which `own_rule` is.
  template <class Stored, class T>
  LOCKSTEP_ELEMENTWISE void apply(const UpdateRule<T>& own_rule, int64_t i) const {
    const T weight = static_cast<const Stored*>(weights)[i],
            gradient = static_cast<const Stored*>(gradients)[i];
    T *first = static_cast<T*>(moments[0]), *second = static_cast<T*>(moments[1]),
      *peak = static_cast<T*>(moments[2]);
    static_cast<Stored*>(target)[i] =
        method == Method::Sgd ? own_rule.template apply<Method::Sgd>(weight, gradient, first, second, peak, i)
        : method == Method::Momentum
            ? own_rule.template apply<Method::Momentum>(weight, gradient, first, second, peak, i)
        : method == Method::Adam
            ? own_rule.template apply<Method::Adam>(weight, gradient, first, second, peak, i)
            : own_rule.template apply<Method::AmsGrad>(weight, gradient, first, second, peak, i);
  }
};

}  // namespace lockstep::kernels
