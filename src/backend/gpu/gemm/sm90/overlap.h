// Lets independent products run side by side on one stream.
//
// The first admits the next kernel only once its own inputs are there, so the others need not wait
// for theirs. One block of each still waits before it ends: what comes after them waits only for
// the last.
#pragma once

namespace hadal::gpu::sm90 {

struct Overlap {
  bool leads = false;
  bool follows = false;
  int sms = 0;  // The product's share, by which its tiles are planned.
};

}  // namespace hadal::gpu::sm90
