#include "cli/chat/line_editor.h"

#include <histedit.h>

#include <cerrno>
#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace hadal {
namespace {

constexpr int kHistoryEntries = 1000;

// While it is asked to, a terminal puts these marks around what is pasted.
constexpr const char* kMarkPastes = "\033[?2004h";
constexpr const char* kStopMarkingPastes = "\033[?2004l";
constexpr const char* kPasteStart = "\033[200~";
constexpr std::wstring_view kPasteEnd = L"\033[201~";

unsigned char InsertPaste(EditLine* editor, wint_t /*key*/) {
  std::wstring pasted;
  wchar_t previous = 0;
  for (wchar_t c = 0; el_wgetc(editor, &c) == 1; previous = c) {
    // Terminals send a line's end as CR.
    if (c != L'\0' && !(c == L'\n' && previous == L'\r')) pasted += c == L'\r' ? L'\n' : c;
    if (!pasted.ends_with(kPasteEnd)) continue;
    pasted.resize(pasted.size() - kPasteEnd.size());
    break;
  }
  el_winsertstr(editor, pasted.c_str());
  return CC_REFRESH;
}

unsigned char InsertNewLine(EditLine* editor, wint_t /*key*/) {
  el_winsertstr(editor, L"\n");
  return CC_REFRESH;
}

const char* ChatPrompt(EditLine* /*editor*/) { return "> "; }

}  // namespace

struct LineEditor::State {
  std::filesystem::path history_file;
  std::unique_ptr<History, decltype(&history_end)> entries{history_init(), history_end};
  std::unique_ptr<EditLine, decltype(&el_end)> editor{el_init("hadal", stdin, stderr, stderr),
                                                      el_end};

  template <typename... Arguments>
  void TellHistory(int operation, Arguments... arguments) const {
    HistEvent event{};
    history(entries.get(), &event, operation, arguments...);
  }

  // It reads the file again first, to keep what other chats have added.
  void Remember(const std::string& message) const {
    std::error_code error;
    if (std::filesystem::is_regular_file(history_file, error)) {
      TellHistory(H_CLEAR);
      TellHistory(H_LOAD, history_file.c_str());
    }
    if (message.empty()) return;
    TellHistory(H_ENTER, message.c_str());
    if (history_file.empty()) return;
    std::filesystem::create_directories(history_file.parent_path(), error);
    TellHistory(H_SAVE, history_file.c_str());  // For its owner's eyes only.
  }
};

LineEditor::LineEditor(std::filesystem::path history_file) {
  // Replies are written in UTF-8 whatever the locale, and libedit drops what it cannot decode.
  std::setlocale(LC_CTYPE, "C.UTF-8");
  // Saving sets the file's mode, which a device such as /dev/null must keep.
  if (std::error_code error; std::filesystem::is_other(history_file, error)) history_file.clear();
  state_ = std::make_unique<State>(std::move(history_file));
  EditLine* editor = state_->editor.get();
  if (editor == nullptr || state_->entries == nullptr) {
    Fail(ErrorCode::kUnavailable, "cannot set up the terminal");
  }
  state_->TellHistory(H_SETSIZE, kHistoryEntries);
  state_->TellHistory(H_SETUNIQUE, 1);
  state_->Remember("");

  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_SIGNAL, 1);
  el_set(editor, EL_PROMPT, ChatPrompt);
  el_set(editor, EL_HIST, history, state_->entries.get());
  el_wset(editor, EL_ADDFN, L"insert-paste", L"Insert pasted text", InsertPaste);
  el_wset(editor, EL_ADDFN, L"insert-new-line", L"Begin another line", InsertNewLine);
  for (const auto& [keys, action] : {std::pair{kPasteStart, "insert-paste"},
                                     {"\033\r", "insert-new-line"},
                                     {"\033\n", "insert-new-line"},
                                     {"\033[3~", "ed-delete-next-char"},
                                     {"\033[1;5C", "em-next-word"},
                                     {"\033[1;5D", "ed-prev-word"},
                                     {"^R", "em-inc-search-prev"},
                                     {"^W", "ed-delete-prev-word"}}) {
    el_set(editor, EL_BIND, keys, action, nullptr);
  }
  el_source(editor, nullptr);  // The user's ~/.editrc.
}

LineEditor::~LineEditor() = default;

std::optional<std::string> LineEditor::Read() {
  std::fputs(kMarkPastes, stderr);
  int count = 0;
  errno = 0;
  const char* line = el_gets(state_->editor.get(), &count);
  const bool was_interrupted = line == nullptr && errno == EINTR;
  std::fputs(kStopMarkingPastes, stderr);
  if (line == nullptr) {
    std::fputs("\n", stderr);
    return was_interrupted ? std::optional(std::string()) : std::nullopt;
  }
  std::string message = line;
  message.erase(message.find_last_not_of("\r\n") + 1);
  state_->Remember(message);
  return message;
}

std::filesystem::path ChatHistoryFile() {
  if (const char* chosen = std::getenv("HADAL_HISTORY")) return chosen;
  const char* state = std::getenv("XDG_STATE_HOME");
  const char* home = std::getenv("HOME");
  if (state != nullptr && *state != '\0') return std::filesystem::path(state) / "hadal/history";
  return home == nullptr ? "" : std::filesystem::path(home) / ".local/state/hadal/history";
}

}  // namespace hadal
