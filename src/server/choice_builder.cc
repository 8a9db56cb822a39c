#include "server/choice_builder.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace hadal {
namespace {

PartKind KindOf(const OutputDelta& delta) {
  if (delta.kind == OutputDelta::Kind::kReasoning) return PartKind::kReasoning;
  return delta.kind == OutputDelta::Kind::kContent ? PartKind::kContent : PartKind::kCall;
}

}  // namespace

ChoiceBuilder::ChoiceBuilder(const GenerationRequest& request, const Context& context,
                             Choice& choice)
    : request_(request),
      context_(context),
      choice_(choice),
      loops_(request.loop_rule),
      max_tokens_(*request.settings.max_tokens) {
  const Prompt& prompt = request.prompts[choice.prompt_index];
  choice.prompt = prompt.tokens;
  choice.usage.prompt_tokens = std::ssize(prompt.tokens);
  after_thinking_ = prompt.tokens_after_thinking;
  if (context.tokenizer != nullptr)
    parser_.emplace(*context.tokenizer, prompt.reply, request.parser);
  if (request.overflow == Overflow::kClamp) {
    // With no room at all, asking for one token gets the engine's own refusal.
    const int room = context.context_length - std::ssize(prompt.tokens);
    max_tokens_ = std::min(max_tokens_, std::max(room, 1));
  }
}

Request ChoiceBuilder::NextRequest() const {
  const int num_written = std::ssize(choice_.tokens);
  Request request = request_.settings;
  request.prompt.assign(choice_.prompt.begin(), choice_.prompt.end());
  request.prompt.insert(request.prompt.end(), choice_.tokens.begin(), choice_.tokens.end());
  request.images = request_.prompts[choice_.prompt_index].images;
  request.max_tokens = max_tokens_ - num_written;
  request.min_tokens = std::max(request.min_tokens - num_written, 0);
  if (begun_) request.prompt_logprobs.reset();
  // A prompt's pages are handed over once, and its other samples find them in the cache.
  if (begun_ || choice_.index % request_.samples_per_prompt != 0) request.handoff.reset();
  if (request.handoff) request.handoff->room += choice_.prompt_index;
  if (request.sampling.seed) *request.sampling.seed += choice_.index % request_.samples_per_prompt;
  if (context_.tokenizer != nullptr && !request.ignore_eos) {
    const std::span<const int32_t> ends = context_.tokenizer->end_tokens();
    request.stop_token_ids.insert(request.stop_token_ids.end(), ends.begin(), ends.end());
  }
  return request;
}

ChoiceBuilder::Next ChoiceBuilder::Consume(RequestEvent event, ChoiceUpdate& update) {
  update.first = !std::exchange(begun_, true);
  update.first_token = choice_.tokens.size();
  if (update.first) {
    choice_.prompt_scores = std::move(event.prompt_scores);
    choice_.usage.cached_tokens = event.cached_tokens;
  }
  Next next = TakeTokens(event);
  const bool full = std::ssize(choice_.tokens) == max_tokens_;
  if (next == Next::kEnd || full || (next == Next::kContinue && event.finish_reason)) {
    const StopReason own_end = loops_.found() ? StopReason::kRepetition : StopReason::kEndOfTurn;
    Finish(next == Next::kEnd ? own_end : StopReason::kLength);
    next = Next::kEnd;
  }
  Publish(update);
  return next;
}

void ChoiceBuilder::Abort(ChoiceUpdate& update) {
  update.first = !std::exchange(begun_, true);
  update.first_token = choice_.tokens.size();
  Finish(StopReason::kAborted);
  Publish(update);
}

// Goes token by token, so that the reply does not depend on how many tokens a step yields.
ChoiceBuilder::Next ChoiceBuilder::TakeTokens(RequestEvent& event) {
  for (size_t i = 0; i < event.tokens.size(); ++i) {
    const int32_t token = event.tokens[i];
    if (token != context_.end_of_thinking && IsOverThinkingBudget()) {
      Write({&*context_.end_of_thinking, 1});
      return Write(std::exchange(after_thinking_, {}));
    }
    Append(token, event.scores.empty() ? TokenScore() : std::move(event.scores[i]));
    if (event.finish_reason == FinishReason::kStop && i + 1 == event.tokens.size()) {
      if (request_.parser.include_stop) Parse(token);
      return Next::kEnd;
    }
    Parse(token);
    if (parser_ && parser_->stopped()) return Next::kEnd;
    loops_.Update(choice_.tokens);
    if (loops_.found()) return Next::kEnd;
    if (token == context_.end_of_thinking && !after_thinking_.empty()) {
      return Write(std::exchange(after_thinking_, {}));
    }
  }
  return Next::kContinue;
}

void ChoiceBuilder::Append(int32_t token, TokenScore score) {
  choice_.tokens.push_back(token);
  if (request_.settings.logprobs) choice_.scores.push_back(std::move(score));
}

void ChoiceBuilder::Parse(int32_t token) {
  if (!parser_) return;
  std::vector<OutputDelta> deltas;
  parser_->Push({&token, 1}, deltas);
  num_parsed_ = choice_.tokens.size();
  AddToParts(std::move(deltas));
  if (token == context_.end_of_thinking && parser_->num_reasoning_tokens() > 0) {
    num_placed_ = num_parsed_;
  }
}

void ChoiceBuilder::AddToParts(std::vector<OutputDelta> deltas) {
  std::vector<Part>& parts = choice_.parts;
  for (OutputDelta& delta : deltas) {
    const bool opens_call = delta.kind == OutputDelta::Kind::kCallName;
    const bool opens = opens_call || parts.empty() || parts.back().kind != KindOf(delta);
    if (opens) {
      parts.push_back(
          {.kind = KindOf(delta), .call_index = delta.call_index, .first_token = num_placed_});
    }
    Part& part = parts.back();
    if (opens_call) {
      part.name = std::exchange(delta.text, {});
      part.call_id = RandomId("call_");
    }
    part.text += delta.text;
    part.end_token = num_placed_ = num_parsed_;
    const bool after_name = !deltas_.empty() && deltas_.back().text.empty();
    if (opens || deltas_.empty() || after_name) {
      deltas_.push_back({.part = static_cast<int>(parts.size()) - 1, .opens = opens});
    }
    deltas_.back().text += delta.text;
  }
}

// Written tokens are certain, so their log-probability is 0.
ChoiceBuilder::Next ChoiceBuilder::Write(std::span<const int32_t> tokens) {
  loops_ = LoopDetector(request_.loop_rule);  // They also break any pattern.
  for (const int32_t token : tokens) {
    if (std::ssize(choice_.tokens) == max_tokens_) break;
    Append(token, {});
    Parse(token);
  }
  return Next::kRestart;
}

bool ChoiceBuilder::IsOverThinkingBudget() const {
  return request_.thinking_budget && context_.end_of_thinking && parser_->in_reasoning() &&
         parser_->num_reasoning_tokens() >= *request_.thinking_budget;
}

void ChoiceBuilder::Finish(StopReason reason) {
  choice_.stop = reason;
  if (!parser_) return;
  std::vector<OutputDelta> deltas;
  parser_->Finish(deltas);
  AddToParts(std::move(deltas));
  if (parser_->matched_stop()) {
    choice_.stop = StopReason::kStopString;
    choice_.matched_stop = *parser_->matched_stop();
  } else if (parser_->made_calls() && reason == StopReason::kEndOfTurn) {
    choice_.stop = StopReason::kToolCalls;
  }
}

void ChoiceBuilder::Publish(ChoiceUpdate& update) {
  choice_.usage.completion_tokens = std::ssize(choice_.tokens);
  if (parser_) choice_.usage.reasoning_tokens = parser_->num_reasoning_tokens();
  std::ranges::move(deltas_, std::back_inserter(update.deltas));
  deltas_.clear();
}

}  // namespace hadal
