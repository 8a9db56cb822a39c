// Answers each line of standard input, all in one batch.
// Usage: batch MODEL [flags of hadal serve] < questions.txt
#include <hadal/hadal.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc < 2) {
    std::cerr << "usage: batch MODEL [flags of hadal serve] < questions.txt\n";
    return 2;
  }
  hadal::Llm llm(argv[1], {argv + 2, argv + argc});

  std::vector<std::vector<hadal::ChatMessage>> conversations;
  for (std::string line; std::getline(std::cin, line);) conversations.push_back({{"user", line}});

  hadal::GenerateOptions options;
  options.max_tokens = 1024;
  options.temperature = 0;
  int status = 0;
  for (const hadal::Reply& reply : llm.Chat(conversations, options)) {
    if (reply.finish == hadal::Reply::Finish::kError) {
      std::cerr << reply.error << '\n';
      status = 1;
    }
    std::cout << reply.text << '\n';
  }
  return status;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
