#include "server/dispatcher.h"

#include <nlohmann/json.hpp>
#include <utility>
#include <variant>

#include "server/api_error.h"
#include "server/http_listener.h"
#include "server/routes/handoff_fields.h"
#include "server/routes/image_reader.h"

namespace hadal {
namespace {

// An id that no reply has is no error, since the reply may just have ended.
Json AbortRequest(const Field& body, GenerationRunner& runner) {
  const Field rid = body["rid"];
  const bool all = body["abort_all"].Bool().value_or(false);
  if (!all && rid.IsBlank()) rid.Expected("the id of a request, unless abort_all is true");
  runner.Abort(all ? std::nullopt : std::optional(ReadRequestId(rid)));
  return {{"success", true}};
}

std::string SimulationHeader(const EngineInfo& info) {
  if (info.simulations.empty()) return "";
  return fmt::format("X-Hadal-Simulated: {}\r\n", ListSimulations(info));
}

}  // namespace

Dispatcher::Dispatcher(ServedModel& model, GenerationRunner& runner, DispatcherOptions options)
    : FrontDoor(options.Access(), SimulationHeader(model.engine().info())),
      model_(model),
      runner_(runner),
      options_(std::move(options)) {}

void Dispatcher::Serve(Visit visit) {
  if (const auto* probe = std::get_if<Route::Probe>(&visit.route.action)) {
    return visit.Send(*probe == Route::Probe::kHealth ? Health() : Metrics());
  }
  if (const auto* page = std::get_if<Route::Page>(&visit.route.action))
    return visit.Send((*page)());
  const auto client_left = std::make_shared<std::atomic<bool>>(false);
  visit.reply->OnDisconnect([client_left] { *client_left = true; });
  // A small file can take seconds to decode, which small bodies of text must not wait for.
  const bool may_have_images = visit.body.size() <= small_bodies_.most_bytes &&
                               SeesImages(model_) && visit.body.find("image") != std::string::npos;
  Lane& lane = may_have_images ? medium_bodies_ : LaneFor(visit.body.size());
  Enqueue(std::move(visit), lane, client_left);
}

HttpResponse Dispatcher::Health() const {
  const EngineHealth health = model_.engine().Health();
  if (health.failed) return {.status = 503, .body = R"({"status":"failed"})"};
  if (health.stalled > options_.longest_healthy_stall) {
    return {.status = 503, .body = R"({"status":"stalled"})"};
  }
  return {.body = R"({"status":"ok"})"};
}

HttpResponse Dispatcher::Metrics() const {
  const Engine& engine = model_.engine();
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8",
          .body = RenderMetrics(model_.name(), engine.info(), engine.Stats(), runner_.metrics(),
                                traffic())};
}

Dispatcher::Lane& Dispatcher::LaneFor(size_t bytes) {
  if (bytes <= small_bodies_.most_bytes) return small_bodies_;
  return bytes <= medium_bodies_.most_bytes ? medium_bodies_ : large_bodies_;
}

void Dispatcher::Enqueue(Visit visit, Lane& lane,
                         const std::shared_ptr<std::atomic<bool>>& client_left) {
  const size_t bytes = visit.body.size();
  if (lane.waiting_bytes > 0 && lane.waiting_bytes + bytes > options_.max_waiting_bytes) {
    return visit.Fail(ToApiError(
        Error(ErrorCode::kOverloaded, "too many requests are waiting to be read; try again")));
  }
  lane.waiting_bytes += bytes;
  visit.caller.most_recalled_bytes = lane.most_bytes;
  lane.workers.Post([this, &lane, bytes, visit = std::move(visit), client_left] {
    try {
      Answer(visit, *client_left);
    } catch (const RecallsMore& more) {
      Enqueue(visit, LaneFor(more.bytes), client_left);
    } catch (const std::exception& error) {
      visit.Fail(ToApiError(error));
    }
    lane.waiting_bytes -= bytes;
  });
}

void Dispatcher::Answer(const Visit& visit, const std::atomic<bool>& client_left) {
  const auto& action = visit.route.action;
  const auto send = [&](const Json& json) { visit.Send({.body = Dump(json)}); };
  if (const auto* report = std::get_if<Route::Report>(&action)) return send((*report)(model_));
  if (const auto* command = std::get_if<Route::Command>(&action)) return send((*command)(model_));
  if (const auto* resource = std::get_if<Route::Resource>(&action)) {
    return send((*resource)(model_, visit.caller));
  }
  // An order is carried out even if its sender has not waited.
  const bool is_abort = std::holds_alternative<Route::Abort>(action);
  if (client_left && !is_abort) return;
  const Json json = ParseClientJson(visit.body, "the body");
  const Field body(json);
  if (is_abort) return send(AbortRequest(body, runner_));
  if (const auto* query = std::get_if<Route::Query>(&action)) return send((*query)(body, model_));
  if (const auto* query = std::get_if<Route::KeyedQuery>(&action)) {
    return send((*query)(body, model_, visit.caller));
  }
  const auto* keyed = std::get_if<Route::KeyedGenerate>(&action);
  GenerationCall call = keyed != nullptr ? (*keyed)(body, model_, visit.caller)
                                         : std::get<Route::Generate>(action)(body, model_);
  ReadHandoff(body, model_.engine().info(), call);
  auto listener = MakeHttpListener(call, visit.route.form, visit.reply, visit.record);
  visit.reply->OnDisconnect(runner_.Start(std::move(call.request), std::move(listener)));
}

}  // namespace hadal
