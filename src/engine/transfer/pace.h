// The time that something lately took for each unit of work. Any thread may call it.
#pragma once

#include <chrono>
#include <cmath>
#include <mutex>
#include <utility>

namespace hadal {

class Pace {
 public:
  // The guess counts as one observation that never fades. The others do, so that what was once slow
  // is tried again.
  Pace(double guessed_units, double guessed_seconds)
      : guessed_units_(guessed_units), guessed_seconds_(guessed_seconds) {}

  void Observe(double units, double seconds) {
    const std::lock_guard lock(mutex_);
    Fade();
    units_ += units;
    seconds_ += seconds;
  }

  double SecondsFor(double units) {
    const std::lock_guard lock(mutex_);
    Fade();
    return units * (guessed_seconds_ + seconds_) / (guessed_units_ + units_);
  }

 private:
  static constexpr std::chrono::duration<double> kHalfLife = std::chrono::minutes(10);

  void Fade() {
    const auto now = std::chrono::steady_clock::now();
    const double kept = std::exp2((std::exchange(faded_, now) - now) / kHalfLife);
    units_ *= kept;
    seconds_ *= kept;
  }

  double guessed_units_;
  double guessed_seconds_;
  std::mutex mutex_;
  double units_ = 0;
  double seconds_ = 0;
  std::chrono::steady_clock::time_point faded_ = std::chrono::steady_clock::now();
};

}  // namespace hadal
