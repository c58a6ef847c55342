#include "data/transfer.h"

#include <curl/curl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <memory>
#include <regex>
#include <span>

#include "cluster/environment.h"
#include "lockstep/error.h"
#include "lockstep/version.h"
#include "support/atomic_file.h"

namespace lockstep::data {
namespace {

constexpr long kPatienceSeconds = 60, kMostRedirects = 10;
constexpr size_t kMostBytes = size_t{64} << 30;

class Receiver {
 public:
  Receiver(const std::filesystem::path& path, std::string digest)
      : file_(path), expected_(std::move(digest)) {}

  // The hub states a file's SHA-256 as it redirects to it.
  void header(std::string_view line) {
    static const std::regex kDigest(R"re(x-linked-etag: *"?([0-9a-f]{64})"?\s*)re", std::regex::icase);
    std::cmatch match;
    if (expected_.empty() && line.size() < 100 && std::regex_match(line.begin(), line.end(), match, kDigest))
      expected_ = match[1];
  }

  void body(std::string_view bytes) {
    if (bytes.empty()) return;
    if (received_ == 0)
      EVP_DigestInit_ex(hash_.get(), expected_.size() == 32 ? EVP_md5() : EVP_sha256(), nullptr);
    received_ += bytes.size();
    if (received_ > kMostBytes) throw Error(fmt::format("it is larger than {} GiB", kMostBytes >> 30));
    EVP_DigestUpdate(hash_.get(), bytes.data(), bytes.size());
    file_.write(bytes);
  }

  void commit() {
    if (received_ == 0) throw Error("it is empty");
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    EVP_DigestFinal_ex(hash_.get(), digest, &length);
    const std::string actual = fmt::format("{:02x}", fmt::join(std::span(digest, length), ""));
    if (!expected_.empty() && strcasecmp(actual.c_str(), expected_.c_str()) != 0)
      throw Error(fmt::format("its checksum is {}, but should be {}", actual, expected_));
    file_.commit();
  }

  // libcurl takes a short count for failure.
  template <void (Receiver::*Handle)(std::string_view)>
  static size_t callback(char* data, size_t /*one*/, size_t count, void* self) {
    auto& receiver = *static_cast<Receiver*>(self);
    try {
      (receiver.*Handle)({data, count});
      return count;
    } catch (const std::exception& error) {
      receiver.failure = error.what();
      return 0;
    }
  }

  std::string failure;

 private:
  AtomicFile file_;
  std::string expected_;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
  size_t received_ = 0;
};

void perform(const std::string& url, Receiver& receiver) {
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
  const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(curl.get(), option, value); };
  char message[CURL_ERROR_SIZE] = "";
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_USERAGENT, "lockstep/" LOCKSTEP_VERSION);
  set(CURLOPT_ERRORBUFFER, message);
  set(CURLOPT_FAILONERROR, 1L);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_MAXREDIRS, kMostRedirects);
  set(CURLOPT_CONNECTTIMEOUT, kPatienceSeconds);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, kPatienceSeconds);
  set(CURLOPT_HEADERFUNCTION, &Receiver::callback<&Receiver::header>);
  set(CURLOPT_HEADERDATA, &receiver);
  set(CURLOPT_WRITEFUNCTION, &Receiver::callback<&Receiver::body>);
  set(CURLOPT_WRITEDATA, &receiver);
  for (const char* name : cluster::env::kCertificateFiles) {
    if (const auto file = cluster::env::get(name)) set(CURLOPT_CAINFO, file->c_str());
  }
  if (const auto folder = cluster::env::get(cluster::env::kCertificateFolder))
    set(CURLOPT_CAPATH, folder->c_str());
  const CURLcode code = curl_easy_perform(curl.get());
  if (!receiver.failure.empty()) throw Error(receiver.failure);
  if (code != CURLE_OK) throw Error(message[0] != 0 ? message : curl_easy_strerror(code));
}

}  // namespace

void transfer(const std::string& url, const std::filesystem::path& path, const std::string& digest) {
  // A mirror's address may hold a password.
  const std::string shown = std::regex_replace(url, std::regex("//[^/]*@"), "//");
  Receiver receiver(path, digest);
  fmt::print(stderr, "Downloading {}\n", shown);
  try {
    perform(url, receiver);
    receiver.commit();
  } catch (const Error& error) {
    throw Error(fmt::format("cannot download {}: {}", shown, error.what()));
  }
}

}  // namespace lockstep::data
