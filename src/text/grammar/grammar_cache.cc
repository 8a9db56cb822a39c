#include "text/grammar/grammar_cache.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace hadal {
namespace {

using Task = std::packaged_task<std::shared_ptr<const Grammar>()>;

// XGrammar recurses along chains of references. Only the part of a stack that is used costs memory.
constexpr size_t kStackBytes = 256 << 20;

// A compilation cannot be interrupted, so nobody may have to wait for its thread.
void RunDetached(std::unique_ptr<Task> task) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  const auto run = [](void* argument) -> void* {
    const std::unique_ptr<Task> owned(static_cast<Task*>(argument));
    (*owned)();
    return nullptr;
  };
  Task* const argument = task.release();
  pthread_t thread;
  const int status = pthread_create(&thread, &attributes, run, argument);
  pthread_attr_destroy(&attributes);
  if (status == 0) return;
  task.reset(argument);
  Fail(ErrorCode::kOverloaded, "no thread could be started to compile the grammar");
}

}  // namespace

bool GrammarCache::Entry::running() const {
  return grammar.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

const Grammar* GrammarCache::Entry::result() const {
  try {
    return running() ? nullptr : grammar.get().get();
  } catch (const Error&) {
    return nullptr;
  }
}

std::shared_ptr<const Grammar> GrammarCache::Get(const GrammarSource& source,
                                                 const Compile& compile) {
  const Entry entry = FindOrStart(source, compile);
  if (entry.grammar.wait_until(entry.deadline) != std::future_status::ready) {
    Fail(ErrorCode::kInvalidArgument,
         "the schema or pattern takes over {} s to compile; make it smaller, or its bounds lower",
         std::chrono::duration<double>(limits_.compile_time).count());
  }
  return entry.grammar.get();
}

GrammarCache::Status GrammarCache::StatusOf(const GrammarSource& source) const {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(source);
  if (found == entries_.end()) return Status::kPending;
  const Entry& entry = found->second;
  if (entry.running() && Clock::now() < entry.deadline) return Status::kPending;
  return entry.result() == nullptr ? Status::kRefused : Status::kCompiled;
}

GrammarCache::Entry GrammarCache::FindOrStart(const GrammarSource& source, const Compile& compile) {
  const std::lock_guard lock(mutex_);
  auto found = entries_.find(source);
  if (found == entries_.end()) {
    if (std::ranges::count_if(entries_, [](const auto& pair) { return pair.second.running(); }) >=
        limits_.compilations) {
      Fail(ErrorCode::kOverloaded, "too many grammars are being compiled; try again");
    }
    MakeRoom();
    auto task = std::make_unique<Task>([compile, source] { return compile(source); });
    Entry entry = {.grammar = task->get_future(), .deadline = Clock::now() + limits_.compile_time};
    RunDetached(std::move(task));
    found = entries_.emplace(source, std::move(entry)).first;
  }
  found->second.last_use = ++num_uses_;
  return found->second;
}

// Drops the entries that were used longest ago. Those that are running stay, to be counted.
void GrammarCache::MakeRoom() {
  const auto bytes_of = [](const auto& pair) {
    const Grammar* grammar = pair.second.result();
    return pair.first.rule.size() + (grammar == nullptr ? 0 : grammar->memory_bytes());
  };
  size_t bytes = 0;
  for (const auto& pair : entries_) bytes += bytes_of(pair);
  while (entries_.size() >= limits_.grammars || bytes > limits_.bytes) {
    const auto oldest = std::ranges::min_element(entries_, {}, [](const auto& pair) {
      return std::pair(pair.second.running(), pair.second.last_use);
    });
    if (oldest == entries_.end() || oldest->second.running()) return;
    bytes -= std::min(bytes, bytes_of(*oldest));
    entries_.erase(oldest);
  }
}

}  // namespace hadal
