// Which function answers which path.
#pragma once

#include <string_view>
#include <variant>

#include "server/api_error.h"
#include "server/caller.h"
#include "server/http.h"
#include "server/reply_writer.h"
#include "server/served_model.h"

namespace hadal {

struct Route {
  // These two need no key, and are answered on the socket thread however busy the workers are.
  enum class Probe { kHealth, kMetrics };
  using Page = HttpResponse (*)();

  // The rest run on a worker. These take no body:
  using Report = Json (*)(const ServedModel&);
  using Command = Json (*)(ServedModel&);
  using Resource = Json (*)(const ServedModel&, const Caller&);
  // And these take JSON:
  struct Abort {};
  using Query = Json (*)(const Field& body, const ServedModel&);
  using KeyedQuery = Json (*)(const Field& body, const ServedModel&, const Caller&);
  using Generate = GenerationCall (*)(const Field& body, const ServedModel&);
  using KeyedGenerate = GenerationCall (*)(const Field& body, const ServedModel&, const Caller&);

  std::string_view path;     // One that ends in a slash takes every path that begins with it.
  std::string_view methods;  // One, or two as "GET, POST".
  std::variant<Probe, Page, Report, Command, Resource, Abort, Query, KeyedQuery, Generate,
               KeyedGenerate>
      action;
  ErrorForm form = ErrorForm::kOpenAi;

  bool Takes(std::string_view method) const;
  bool IsOpenToAll() const;
};

struct RouteMatch {
  const Route* route = nullptr;  // Null if there is none.
  std::string_view item;         // As in Caller. It borrows the path.
};

// The first route of the table that takes the path.
RouteMatch FindRoute(std::string_view path);

}  // namespace hadal
