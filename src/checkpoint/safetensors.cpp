// A safetensors file is the length of its header as a little-endian 64-bit number, the header in JSON, and
// the tensors' contiguous bytes, end to end with no gap.

#include "checkpoint/safetensors.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <bit>
#include <fstream>
#include <nlohmann/json.hpp>

#include "lockstep/checkpoint.h"
#include "support/atomic_file.h"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little);

using nlohmann::json;

constexpr uint64_t kMostHeaderBytes = 100'000'000;  // the format's own limit
constexpr const char* kMetadata = "__metadata__";

struct TypeName {
  at::ScalarType type;
  std::string_view name;
};

constexpr TypeName kTypes[] = {
    {at::kBool, "BOOL"},
    {at::kByte, "U8"},
    {at::kChar, "I8"},
    {at::kUInt16, "U16"},
    {at::kShort, "I16"},
    {at::kUInt32, "U32"},
    {at::kInt, "I32"},
    {at::kUInt64, "U64"},
    {at::kLong, "I64"},
    {at::kHalf, "F16"},
    {at::kBFloat16, "BF16"},
    {at::kFloat, "F32"},
    {at::kDouble, "F64"},
    {at::kComplexFloat, "C64"},
    {at::kFloat8_e4m3fn, "F8_E4M3"},
    {at::kFloat8_e5m2, "F8_E5M2"},
};

struct HeaderEntry {
  std::string name;
  at::ScalarType type;
  std::vector<int64_t> shape;
  uint64_t begin, end;
};

int64_t size_from(const json& value) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > INT64_MAX)
    throw InputError("a size is not a whole number of 0 or more");
  return value.get<int64_t>();
}

HeaderEntry parse_entry(const std::string& name, const json& fields) {
  const auto dtype = fields.at("dtype").get<std::string>();
  const auto* type = std::ranges::find(kTypes, dtype, &TypeName::name);
  if (type == std::end(kTypes)) throw InputError(fmt::format("{:?} has the unknown dtype {:?}", name, dtype));
  const json& offsets = fields.at("data_offsets");
  HeaderEntry entry{
      name, type->type, {}, uint64_t(size_from(offsets.at(0))), uint64_t(size_from(offsets.at(1)))};
  double bytes = c10::elementSize(entry.type);  // exact for any real file, and cannot wrap around
  double reach = bytes;                         // of the strides, which an empty tensor has too
  for (const json& size : fields.at("shape").get_ref<const json::array_t&>()) {
    bytes *= entry.shape.emplace_back(size_from(size));
    reach *= std::max<int64_t>(1, entry.shape.back());
  }
  if (reach > 0x1p62) throw InputError(fmt::format("the shape of {:?} is too large", name));
  if (entry.end < entry.begin || bytes != static_cast<double>(entry.end - entry.begin)) {
    throw InputError(fmt::format("the shape of {:?} does not match its length", name));
  }
  return entry;
}

void read(std::istream& file, void* to, uint64_t bytes) {
  if (!file.read(static_cast<char*>(to), bytes)) throw InputError("it is truncated");
}

json read_header(std::istream& file, uint64_t file_bytes) {
  uint64_t header_bytes = 0;
  read(file, &header_bytes, sizeof header_bytes);
  if (header_bytes > std::min(kMostHeaderBytes, file_bytes - sizeof header_bytes)) {
    throw InputError(fmt::format("it claims a header of {} bytes", header_bytes));
  }
  std::string text(header_bytes, '\0');
  read(file, text.data(), header_bytes);
  return json::parse(text);
}

// Their offsets are from the start of the file.
std::vector<HeaderEntry> read_entries(std::istream& file, uint64_t file_bytes) {
  const json header = read_header(file, file_bytes);
  std::vector<HeaderEntry> entries;
  for (const auto& [name, fields] : header.get_ref<const json::object_t&>()) {
    if (name != kMetadata) entries.push_back(parse_entry(name, fields));
  }
  std::ranges::sort(entries, {}, [](const HeaderEntry& entry) { return std::pair(entry.begin, entry.end); });
  uint64_t end = 0;
  for (const HeaderEntry& entry : entries) {
    if (entry.begin != std::exchange(end, entry.end)) throw InputError("its tensors overlap or leave a gap");
  }
  if (const uint64_t held = file_bytes - file.tellg(); held != end) {
    throw InputError(fmt::format("its header claims {} bytes of tensors, but it holds {}", end, held));
  }
  for (HeaderEntry& entry : entries) entry.begin += file.tellg();
  return entries;
}

auto read_file(const std::filesystem::path& path, const auto& reader) {
  std::error_code error;
  const uint64_t bytes = std::filesystem::file_size(path, error);
  if (error) throw InputError(fmt::format("cannot read {}: {}", path.string(), error.message()));
  const auto file = std::make_shared<std::ifstream>(path, std::ios::binary);
  if (!*file) throw InputError(fmt::format("cannot read {}: {}", path.string(), std::strerror(errno)));
  const auto damaged = [&](std::string_view why) {
    return InputError(fmt::format("{} is not a sound safetensors file: {}", path.string(), why));
  };
  try {
    return reader(file, bytes);
  } catch (const InputError& why) {
    throw damaged(why.what());
  } catch (const json::exception&) {
    throw damaged("its header is malformed");
  }
}

}  // namespace

void checkpoint::write_lazily(const std::filesystem::path& path, const LazyTensors& tensors,
                              const Metadata& metadata) {
  // Wider types first, so that every tensor is aligned.
  std::vector<std::pair<std::string, Lazy>> sorted(tensors.begin(), tensors.end());
  std::ranges::stable_sort(sorted, std::greater(),
                           [](const auto& item) { return item.second.form.element_size(); });
  json header = {{kMetadata, metadata}};
  header[kMetadata]["format"] = "pt";
  uint64_t offset = 0;
  for (const auto& [name, lazy] : sorted) {
    const at::Tensor& tensor = lazy.form;
    const auto* type = std::ranges::find(kTypes, tensor.scalar_type(), &TypeName::type);
    if (type == std::end(kTypes) || tensor.layout() != at::kStrided) {
      throw InputError(fmt::format("safetensors cannot hold {}, a {}", name, tensor.toString()));
    }
    if (header.contains(name)) throw InputError(fmt::format("cannot save a second tensor named {}", name));
    header[name] = {{"dtype", type->name},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t header_bytes = text.size();

  AtomicFile file(path);
  file.write({reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes});
  file.write(text);
  for (const auto& [name, lazy] : sorted) {
    const at::Tensor plain = lazy.values().detach().cpu().resolve_conj().resolve_neg().contiguous();
    file.write({static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()});
  }
  file.commit();
}

checkpoint::LazyTensors checkpoint::read_lazily(const std::filesystem::path& path) {
  return read_file(path, [&](const std::shared_ptr<std::ifstream>& file, uint64_t bytes) {
    LazyTensors tensors;
    for (const HeaderEntry& entry : read_entries(*file, bytes)) {
      tensors[entry.name] = {
          at::empty(entry.shape, at::device(at::kMeta).dtype(entry.type)), [file, path, entry] {
            at::Tensor tensor = at::empty(entry.shape, entry.type);
            if (file->seekg(entry.begin).read(static_cast<char*>(tensor.data_ptr()), tensor.nbytes()))
              return tensor;
            throw Error(fmt::format("cannot read {} from {}", entry.name, path.string()));
          }};
    }
    return tensors;
  });
}

void write_safetensors(const std::filesystem::path& path, const NamedTensors& tensors,
                       const Metadata& metadata) {
  checkpoint::LazyTensors lazy;
  for (const auto& [name, tensor] : tensors) {
    if (!lazy.emplace(name, checkpoint::Lazy::of(tensor)).second)
      throw InputError(fmt::format("cannot save a second tensor named {}", name));
  }
  checkpoint::write_lazily(path, lazy, metadata);
}

NamedTensors read_safetensors(const std::filesystem::path& path) {
  NamedTensors tensors;
  for (const auto& [name, lazy] : checkpoint::read_lazily(path)) tensors.emplace_back(name, lazy.values());
  return tensors;
}

NamedTensors read_shapes(const std::filesystem::path& path) {
  NamedTensors tensors;
  for (const auto& [name, lazy] : checkpoint::read_lazily(path)) tensors.emplace_back(name, lazy.form);
  return tensors;
}

Metadata read_metadata(const std::filesystem::path& path) {
  return read_file(path, [](const std::shared_ptr<std::ifstream>& file, uint64_t bytes) {
    json header = read_header(*file, bytes);
    auto metadata = header[kMetadata].is_null() ? Metadata() : header[kMetadata].get<Metadata>();
    metadata.erase("format");
    return metadata;
  });
}

}  // namespace lockstep
