// Copies files of one commit from the Hub into the cache, several at a time, with progress in the
// log. What a failed or interrupted download received is kept for the next.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "checkpoint/hub_cache.h"
#include "checkpoint/hub_client.h"

namespace hadal {

// Calls `action` again, after doubling delays, while it throws kUnavailable; four times in all.
void Retry(std::chrono::milliseconds first_delay, const std::function<void()>& action);

// Skips the files that the snapshot has.
void DownloadFiles(const HubClient& client, const HubCache& cache, const std::string& commit,
                   std::vector<std::string> names, std::chrono::milliseconds first_retry_delay);

}  // namespace hadal
