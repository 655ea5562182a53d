// A folder of serialized executables that processes share: the disk cache, or a bundle.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "ir/hash.h"

namespace torchtpu::engine {

class DiskCache {
 public:
  // `compiler` describes all that an executable depends on besides its program. An entry is code, so a private cache
  // reads only files that nobody but this user can have written.
  DiskCache(std::filesystem::path folder, std::string_view compiler, bool is_private);

  const std::filesystem::path& folder() const { return folder_; }
  bool has(const ir::Hash& program) const;

  // Gives nothing if the entry is missing, damaged or foreign.
  std::optional<std::string> read(const ir::Hash& program) const;

  // Atomic. Raises std::system_error if the folder is full or cannot be written.
  void write(const ir::Hash& program, std::string_view executable) const;

  // Removes the least recently used entries if the folder may have outgrown the number in its file "limit".
  void trim() const;

  // Waits until no other process holds the lock to compile `program`. It ends with its holder or its process.
  using Lock = std::shared_ptr<void>;
  Lock lock(const ir::Hash& program) const;

  static constexpr int64_t kDefaultLimit = int64_t{4} << 30;

 private:
  struct Header;
  Header header_for(const ir::Hash& program, std::string_view executable) const;
  ir::Hash key_of(const ir::Hash& program) const { return ir::Hash(compiler_).add(program); }
  std::filesystem::path path_of(const ir::Hash& program) const;
  void make_folder() const;

  std::filesystem::path folder_;
  ir::Hash compiler_;
  bool is_private_;
  struct Room;
  std::shared_ptr<Room> room_;
};

}  // namespace torchtpu::engine
