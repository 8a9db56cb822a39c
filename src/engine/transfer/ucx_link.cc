#include "engine/transfer/ucx_link.h"

#include "base/error.h"

#if __has_include(<ucp/api/ucp.h>)

#include <dlfcn.h>
#include <poll.h>
#include <ucp/api/ucp.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <string_view>
#include <utility>

namespace hadal {

// The library stays open, since it has threads of its own.
class Ucx {
  void* library_ = Open();

  static void* Open() {
    // It would take over signals, and log to standard output.
    setenv("UCX_HANDLE_ERRORS", "none", 0);
    setenv("UCX_ERROR_SIGNALS", "", 0);
    setenv("UCX_DEBUG_SIGNO", "0", 0);
    setenv("UCX_LOG_FILE", "stderr", 0);
    void* library = dlopen("libucp.so.0", RTLD_NOW | RTLD_GLOBAL);
    if (library == nullptr) {
      Fail(ErrorCode::kUnavailable,
           "--disaggregation-mode needs UCX; install libucx0, or add its folder to "
           "LD_LIBRARY_PATH ({})",
           dlerror());
    }
    return library;
  }

  void* Find(const char* name) const {
    void* function = dlsym(library_, name);
    if (function == nullptr) {
      Fail(ErrorCode::kUnavailable, "this UCX has no {}; install 1.12 or later", name);
    }
    return function;
  }

 public:
  static const Ucx& Get() {
    static const Ucx ucx;
    return ucx;
  }

// NOLINTBEGIN(bugprone-macro-parentheses): the name is declared.
#define HADAL_UCX_FUNCTION(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(Find(#name))
  // NOLINTEND(bugprone-macro-parentheses)
  HADAL_UCX_FUNCTION(ucs_status_string);
  HADAL_UCX_FUNCTION(ucp_config_read);
  HADAL_UCX_FUNCTION(ucp_config_modify);
  HADAL_UCX_FUNCTION(ucp_config_release);
  HADAL_UCX_FUNCTION(ucp_init_version);
  HADAL_UCX_FUNCTION(ucp_cleanup);
  HADAL_UCX_FUNCTION(ucp_worker_create);
  HADAL_UCX_FUNCTION(ucp_worker_destroy);
  HADAL_UCX_FUNCTION(ucp_worker_get_address);
  HADAL_UCX_FUNCTION(ucp_worker_release_address);
  HADAL_UCX_FUNCTION(ucp_worker_get_efd);
  HADAL_UCX_FUNCTION(ucp_worker_arm);
  HADAL_UCX_FUNCTION(ucp_worker_progress);
  HADAL_UCX_FUNCTION(ucp_ep_create);
  HADAL_UCX_FUNCTION(ucp_ep_close_nbx);
  HADAL_UCX_FUNCTION(ucp_tag_send_sync_nbx);
  HADAL_UCX_FUNCTION(ucp_tag_recv_nbx);
  HADAL_UCX_FUNCTION(ucp_request_check_status);
  HADAL_UCX_FUNCTION(ucp_request_cancel);
  HADAL_UCX_FUNCTION(ucp_request_free);
#undef HADAL_UCX_FUNCTION

  void Check(ucs_status_t status, std::string_view action) const {
    if (status == UCS_OK) return;
    Fail(ErrorCode::kUnavailable, "UCX failed to {}: {}", action, ucs_status_string(status));
  }
};

namespace {

constexpr ucp_tag_t kParcelTag = 1;
constexpr int kUcxPollMs = 50;

// UCX would otherwise listen on every interface of the machine.
std::string NetDevicesOf(const Socket& control, const std::string& ib_devices) {
  std::string devices = control.LocalInterface();
  if (devices.empty()) Fail(ErrorCode::kUnavailable, "the connection is on no known interface");
  const std::string wanted = "," + ib_devices + ",";
  std::error_code error;
  for (const auto& card : std::filesystem::directory_iterator("/sys/class/infiniband", error)) {
    const std::string name = card.path().filename();
    if (!ib_devices.empty() && wanted.find("," + name + ",") == std::string::npos) continue;
    for (const auto& port : std::filesystem::directory_iterator(card.path() / "ports", error)) {
      devices += fmt::format(",{}:{}", name, port.path().filename().string());
    }
  }
  return devices;
}

}  // namespace

class UcxLink::State {
 public:
  State(const Socket& control, std::chrono::milliseconds timeout)
      : control_(control), timeout_(timeout) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { Close(); }

  void Open(const std::string& devices) {
    ucp_config_t* config = nullptr;
    ucx_.Check(ucx_.ucp_config_read(nullptr, nullptr, &config), "read its settings");
    const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> owner(config,
                                                                       ucx_.ucp_config_release);
    ucx_.Check(ucx_.ucp_config_modify(config, "NET_DEVICES", devices.c_str()), "choose devices");
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
    ucx_.Check(ucx_.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context_),
               "start");
    const ucp_worker_params_t worker = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucx_.Check(ucx_.ucp_worker_create(context_, &worker, &worker_), "make a worker");
    ucx_.Check(ucx_.ucp_worker_get_efd(worker_, &events_), "give its events");
  }

  std::string Address() const {
    ucp_address_t* address = nullptr;
    size_t bytes = 0;
    ucx_.Check(ucx_.ucp_worker_get_address(worker_, &address, &bytes), "give its address");
    std::string copy(reinterpret_cast<const char*>(address), bytes);
    ucx_.ucp_worker_release_address(worker_, address);
    return copy;
  }

  void Connect(const std::string& address) {
    const auto on_error = [](void* failure, ucp_ep_h, ucs_status_t status) {
      *static_cast<ucs_status_t*>(failure) = status;
    };
    const ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = reinterpret_cast<const ucp_address_t*>(address.data()),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_error, &failure_}};
    ucx_.Check(ucx_.ucp_ep_create(worker_, &params, &endpoint_), "reach the other server");
  }

  // A worker runs only inside these two, so a send lasts until the other side has the bytes.
  void Send(std::span<const std::byte> bytes) {
    const ucp_request_param_t params = {};
    Await(ucx_.ucp_tag_send_sync_nbx(endpoint_, bytes.data(), bytes.size(), kParcelTag, &params));
  }

  void Receive(std::span<std::byte> bytes) {
    size_t received = 0;
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                  UCP_OP_ATTR_FIELD_USER_DATA |
                                                  UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                  .user_data = &received};
    params.cb.recv = [](void*, ucs_status_t status, const ucp_tag_recv_info_t* info, void* count) {
      if (status == UCS_OK) *static_cast<size_t*>(count) = info->length;
    };
    Await(ucx_.ucp_tag_recv_nbx(worker_, bytes.data(), bytes.size(), kParcelTag, ~ucp_tag_t{0},
                                &params));
    if (received != bytes.size()) {
      Fail(ErrorCode::kUnavailable, "{} bytes came in place of {}", received, bytes.size());
    }
  }

  // Sends what the worker still owes the other side, such as the word that a message has come.
  void Flush() {
    while (ucx_.ucp_worker_progress(worker_) != 0) {
    }
  }

 private:
  void Await(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return ucx_.Check(UCS_PTR_STATUS(request), "move pages");
    request_ = request;
    try {
      const Deadline deadline = std::chrono::steady_clock::now() + timeout_;
      ucs_status_t status = UCS_INPROGRESS;
      while ((status = ucx_.ucp_request_check_status(request)) == UCS_INPROGRESS) {
        if (ucx_.ucp_worker_progress(worker_) != 0) continue;
        ucx_.Check(failure_, "move pages");
        if (ucx_.ucp_worker_arm(worker_) == UCS_OK) Sleep();
        if (std::chrono::steady_clock::now() > deadline) {
          Fail(ErrorCode::kUnavailable, "pages did not pass within {} s", timeout_.count() / 1e3);
        }
      }
      ucx_.Check(status, "move pages");
    } catch (const Error&) {
      Close();
      throw;
    }
    ucx_.ucp_request_free(std::exchange(request_, nullptr));
  }

  void Sleep() const {
    std::array<pollfd, 2> watched = {{{events_, POLLIN}, {control_.descriptor(), POLLRDHUP}}};
    poll(watched.data(), watched.size(), kUcxPollMs);
    if (watched[1].revents != 0) throw ConnectionLost();
  }

  void Close() {
    if (request_ != nullptr) ucx_.ucp_request_cancel(worker_, request_);
    if (endpoint_ != nullptr) {
      const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                          .flags = UCP_EP_CLOSE_FLAG_FORCE};
      ucs_status_ptr_t closing = ucx_.ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &params);
      Flush();
      if (UCS_PTR_IS_PTR(closing)) ucx_.ucp_request_free(closing);
    }
    if (request_ != nullptr) ucx_.ucp_request_free(std::exchange(request_, nullptr));
    if (worker_ != nullptr) ucx_.ucp_worker_destroy(std::exchange(worker_, nullptr));
    if (context_ != nullptr) ucx_.ucp_cleanup(std::exchange(context_, nullptr));
  }

  const Ucx& ucx_ = Ucx::Get();
  const Socket& control_;
  std::chrono::milliseconds timeout_;
  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  ucs_status_ptr_t request_ = nullptr;
  ucs_status_t failure_ = UCS_OK;
  int events_ = -1;
};

void RequireUcx() { Ucx::Get(); }

UcxLink::UcxLink(const Socket& control, const std::string& ib_devices,
                 std::chrono::milliseconds timeout)
    : state_(std::make_unique<State>(control, timeout)) {
  state_->Open(NetDevicesOf(control, ib_devices));
}

UcxLink::~UcxLink() = default;

std::string UcxLink::address() const { return state_->Address(); }
void UcxLink::Connect(const std::string& address) { state_->Connect(address); }
void UcxLink::Send(std::span<const std::byte> bytes) { state_->Send(bytes); }

void UcxLink::Receive(std::span<std::byte> bytes) {
  state_->Receive(bytes);
  state_->Flush();
}

}  // namespace hadal

#else

namespace hadal {

class UcxLink::State {};

void RequireUcx() {
  Fail(
      ErrorCode::kUnavailable,
      "--disaggregation-mode needs UCX, which this build lacks; install libucx-dev and build anew");
}

UcxLink::UcxLink(const Socket&, const std::string&, std::chrono::milliseconds) { RequireUcx(); }
UcxLink::~UcxLink() = default;
std::string UcxLink::address() const { return {}; }
void UcxLink::Connect(const std::string&) {}
void UcxLink::Send(std::span<const std::byte>) {}
void UcxLink::Receive(std::span<std::byte>) {}

}  // namespace hadal

#endif
