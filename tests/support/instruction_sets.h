#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <functional>

namespace lockstep {

/// Runs `test` with each instruction set that this processor has as the best one, but for those in `skipped`.
inline void on_each_instruction_set(const std::function<void()>& test, int64_t skipped = 0) {
  for (int64_t rest = hwy::SupportedTargets() & ~skipped; rest != 0; rest &= rest - 1) {
    hwy::SetSupportedTargetsForTest(rest);
    SCOPED_TRACE(hwy::TargetName(rest & -rest));
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace lockstep
