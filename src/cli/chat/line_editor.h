// Reads messages from the terminal with libedit: Emacs keys, history, and a paste of several lines
// as one message. It draws on standard error. One thread uses it.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

namespace hadal {

class LineEditor {
 public:
  // With an empty path, the history lasts only as long as the editor.
  explicit LineEditor(std::filesystem::path history_file);
  ~LineEditor();

  // Nothing at the end of input. A signal that is handled gives an empty message.
  std::optional<std::string> Read();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// From HADAL_HISTORY, or else in the user's folder for state.
std::filesystem::path ChatHistoryFile();

}  // namespace hadal
