// hadal._native, which python/hadal/_native.pyi describes. No call waits for longer than it is
// told to, so Python keeps handling signals, and no thread of ours ever needs the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <future>
#include <nlohmann/json.hpp>
#include <thread>

#include "library/python/messages.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

namespace nb = nanobind;

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  // While it exits, Python ends a daemon thread that asks for the GIL by unwinding its stack. That
  // would abort the process, so such a thread sleeps, as it does from Python 3.14 on.
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// The model lives on a thread of its own. Loading can thus be interrupted, and the processes of
// further ranks, which end with the thread that started them, last as long as the model.
class PythonModel {
 public:
  PythonModel(const std::string& model, const std::vector<std::string>& flags,
              const std::string& program)
      : command_(ReadServeFlags(model, flags)) {
    command_.model.engine.parallel.program = program;
    owner_ = std::jthread([this](const std::stop_token& stop) { Own(stop); });
  }

  ~PythonModel() {
    const WithoutGil without_gil;
    owner_ = {};
  }

  bool AwaitLoaded(int timeout_ms) const {
    if (model_.wait_for(std::chrono::milliseconds(timeout_ms)) != std::future_status::ready) {
      return false;
    }
    model_.get();  // Throws what loading threw.
    return true;
  }

  OfflineModel& get() const { return *model_.get(); }

  std::string Ask(Json (*route)(const Field&, const ServedModel&), const std::string& body) const {
    const Json json = ParseClientJson(body, "the request");
    return Dump(route(Field(json), get().served()));
  }

 private:
  void Own(const std::stop_token& stop) {
    command_.source.stop = stop;
    command_.model.engine.on_load_progress = [stop](int64_t, int64_t) {
      if (stop.stop_requested()) Fail(ErrorCode::kUnavailable, "loading was interrupted");
    };
    std::optional<OfflineModel> model;
    try {
      loaded_.set_value(&model.emplace(command_));
    } catch (const std::exception&) {
      return loaded_.set_exception(std::current_exception());
    }
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait(lock, stop, [] { return false; });
  }

  Command command_;
  std::promise<OfflineModel*> loaded_;
  std::shared_future<OfflineModel*> model_ = loaded_.get_future();
  std::jthread owner_;
};

class PythonBatch {
 public:
  explicit PythonBatch(std::shared_ptr<PythonModel> model)
      : model_(std::move(model)), batch_(std::in_place, model_->get()) {}

  void Add(const std::string& body) {
    batch_.value().Add(ReadPythonRequest(body, model_->get().served()));
  }

  std::optional<std::pair<size_t, std::string>> Next(int timeout_ms) {
    const std::optional<PromptBatch::Result> result =
        batch_.value().Next(std::chrono::milliseconds(timeout_ms));
    if (!result) return std::nullopt;
    if (result->error) {
      Fail(result->error->code(), "prompt {}: {}", result->index, result->error->what());
    }
    return std::pair(result->index, WritePythonResult(*result, model_->get().served()));
  }

  void Close() {
    batch_.reset();
    model_.reset();
  }

 private:
  std::shared_ptr<PythonModel> model_;
  std::optional<PromptBatch> batch_;
};

void TranslateError(const std::exception_ptr& thrown, void* unsupported_error) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* type = PyExc_RuntimeError;
    const ErrorCode code = error.code();
    if (code == ErrorCode::kInvalidArgument || code == ErrorCode::kContextOverflow) {
      type = PyExc_ValueError;
    }
    if (code == ErrorCode::kNotFound) type = PyExc_FileNotFoundError;
    if (code == ErrorCode::kUnsupported) type = static_cast<PyObject*>(unsupported_error);
    PyErr_Format(type, "%s", error.what());  // Unlike PyErr_SetString, it takes any bytes.
  }
}

void DefineModule(nb::module_& module) {
  using Unlocked = nb::call_guard<WithoutGil>;
  nb::set_leak_warnings(false);  // A daemon thread may hold a model to the end.
  PyObject* unsupported = PyErr_NewException("hadal.UnsupportedError", PyExc_ValueError, nullptr);
  module.attr("UnsupportedError") = nb::handle(unsupported);
  nb::register_exception_translator(TranslateError, unsupported);

  module.attr("version") = HADAL_VERSION;
  module.def("check_flags",
             [](const std::vector<std::string>& flags) { ReadServeFlags("model", flags); });

  nb::class_<PythonModel>(module, "Model")
      .def(nb::init<const std::string&, const std::vector<std::string>&, const std::string&>())
      .def("await_loaded", &PythonModel::AwaitLoaded, Unlocked())
      .def(
          "tokenize",
          [](const PythonModel& self, const std::string& body) { return self.Ask(Tokenize, body); },
          Unlocked())
      .def(
          "detokenize",
          [](const PythonModel& self, const std::string& body) {
            return self.Ask(Detokenize, body);
          },
          Unlocked())
      .def("flush_cache",
           [](const PythonModel& self) { self.get().served().engine().FlushCache(); });

  nb::class_<PythonBatch>(module, "Batch")
      .def(nb::init<std::shared_ptr<PythonModel>>())
      .def("add", &PythonBatch::Add, Unlocked())
      .def("next", &PythonBatch::Next, Unlocked())
      .def("close", &PythonBatch::Close);
}

}  // namespace
}  // namespace hadal

NB_MODULE(_native, module) { hadal::DefineModule(module); }
