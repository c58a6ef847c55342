#include "data/transfer.h"
#include "lockstep/error.h"

void lockstep::data::transfer(const std::string& url, const std::filesystem::path& path,
                              const std::string& /*digest*/) {
  throw InputError("this Lockstep was built without libcurl: save " + url + " as " + path.string());
}
