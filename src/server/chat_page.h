// The chat page at /. The build joins the files of page/, and the libraries that they use, into one
// document inside the program.
#pragma once

#include "server/http.h"

namespace hadal {

HttpResponse ChatPage();

}  // namespace hadal
