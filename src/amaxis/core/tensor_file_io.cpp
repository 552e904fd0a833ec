// The parts of TensorFile that reach a disk or a device.

#include "amaxis/core/copy.h"
#include "amaxis/core/internal/check.h"
#include "amaxis/core/internal/fail.h"
#include "amaxis/core/internal/file.h"
#include "amaxis/core/internal/json.h"
#include "amaxis/core/internal/safetensors_codec.h"
#include "amaxis/core/tensor_file.h"

namespace amaxis {

TensorFile TensorFile::load(const std::filesystem::path& path) {
  return with_origin(path.native(), [&] {
    InputFile input(path);
    const auto read = [&](std::span<std::byte> into) { input.read(into); };
    const std::int64_t memory = Context(Device::cpu()).available_memory();
    TensorFile file = SafetensorsCodec::decode(read, input.size(), memory);
    file.origin_ = path;
    return file;
  });
}

void TensorFile::save(const std::filesystem::path& path) const {
  with_origin(path.native(), [&] {
    AtomicFile output(path);
    SafetensorsCodec::encode(*this, [&](std::span<const std::byte> part) { output.write(part); });
    output.commit();
  });
}

void TensorFile::check_can_save(const std::filesystem::path& path) {
  with_origin(path.native(), [&] { const AtomicFile never_committed(path); });
}

void TensorFile::put(Context& ctx, const std::string& name, const TensorView& tensor) {
  const Check check(ctx, "TensorFile::put");
  if (name == safetensors::kMetadataKey) check.refuse("name", "any but the format's own", name);
  with_origin("TensorFile::put: name", [&] { json_string(name); });
  check.host_or_device(name, tensor).contiguous();

  const Shape& shape = tensor.shape();
  Entry entry{.info = {name,
                       &safetensors::element_type(tensor.dtype()),
                       {shape.begin(), shape.end()},
                       tensor.bytes()},
              .data = std::vector<std::byte>(tensor.bytes())};
  copy(ctx, tensor, TensorView(entry.data.data(), tensor.dtype(), Device::cpu(), shape));
  tensors_.insert_or_assign(name, std::make_shared<const Entry>(std::move(entry)));
}

}  // namespace amaxis
