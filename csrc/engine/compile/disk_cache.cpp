#include "engine/compile/disk_cache.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

namespace torchtpu::engine {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr size_t kNameLength = 32;
constexpr size_t kLargestEntry = size_t{8} << 30;  // A plugin cannot serialize more than a few GB.

// A holder that was stopped, and not killed, must not stall the others for good.
constexpr auto kLongestWait = 20min;

[[noreturn]] void raise_errno() { throw std::system_error(errno, std::generic_category()); }

class File {
 public:
  // Without O_NONBLOCK, opening a pipe that was left under an entry's name would never return.
  File(const fs::path& path, int flags, mode_t mode = 0)
      : number_(open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, mode)) {}
  ~File() {
    if (number_ >= 0) close(number_);
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int number() const { return number_; }

  // Moves all of `size` bytes by read(2) or write(2).
  template <class Move, class Byte>
  bool transfer(Move move, Byte* bytes, size_t size) const {
    while (size > 0) {
      const ssize_t moved = move(number_, bytes, size);
      if (moved < 0 && errno == EINTR) continue;
      if (moved <= 0) return false;
      bytes += moved;
      size -= moved;
    }
    return true;
  }

 private:
  int number_;
};

// The folder may be one that the user keeps other things in.
bool is_ours(const fs::path& path) {
  const std::string stem = path.stem();
  return (path.extension() == ".bin" || path.extension() == ".part") && stem.size() == kNameLength &&
         stem.find_first_not_of("0123456789abcdef") == std::string::npos;
}

}  // namespace

struct DiskCache::Header {
  std::array<char, 16> format;
  ir::Hash key;
  ir::Hash checksum;
  bool operator==(const Header&) const = default;
};

// The bytes that this process may still write before it looks at the whole folder again.
struct DiskCache::Room {
  std::mutex mutex;
  int64_t bytes = 0;
};

DiskCache::DiskCache(fs::path folder, std::string_view compiler, bool is_private)
    : folder_(std::move(folder)),
      compiler_(ir::Hash().add(compiler)),
      is_private_(is_private),
      room_(std::make_shared<Room>()) {}

DiskCache::Header DiskCache::header_for(const ir::Hash& program, std::string_view executable) const {
  return {{"torchtpu bin 1\n"}, key_of(program), ir::Hash().add(executable)};
}

fs::path DiskCache::path_of(const ir::Hash& program) const { return folder_ / (to_hex(key_of(program)) + ".bin"); }

void DiskCache::make_folder() const {
  std::error_code ignored;
  fs::create_directories(folder_.parent_path(), ignored);
  mkdir(folder_.c_str(), is_private_ ? 0700 : 0777);
}

bool DiskCache::has(const ir::Hash& program) const { return access(path_of(program).c_str(), F_OK) == 0; }

std::optional<std::string> DiskCache::read(const ir::Hash& program) const {
  const File file(path_of(program), O_RDONLY);
  struct stat status{};
  if (fstat(file.number(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  if (is_private_ && (status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)))) return std::nullopt;

  Header header{};
  if (!file.transfer(::read, reinterpret_cast<char*>(&header), sizeof header)) return std::nullopt;
  const size_t size = status.st_size - sizeof header;
  if (header.key != key_of(program) || size > kLargestEntry) return std::nullopt;
  std::string executable(size, '\0');
  if (!file.transfer(::read, executable.data(), executable.size())) return std::nullopt;
  if (header != header_for(program, executable)) return std::nullopt;
  if (is_private_) futimens(file.number(), nullptr);
  return executable;
}

void DiskCache::write(const ir::Hash& program, std::string_view executable) const {
  make_folder();
  std::random_device random;
  const fs::path part = folder_ / (to_hex(key_of(program).add(random()).add(random())) + ".part");
  const File file(part, O_WRONLY | O_CREAT | O_EXCL, is_private_ ? 0600 : 0666);
  if (file.number() < 0) raise_errno();
  const auto remove = c10::make_scope_exit([&] { unlink(part.c_str()); });
  const Header header = header_for(program, executable);
  if (!file.transfer(::write, reinterpret_cast<const char*>(&header), sizeof header) ||
      !file.transfer(::write, executable.data(), executable.size()) ||
      rename(part.c_str(), path_of(program).c_str()) != 0) {
    raise_errno();
  }
  const std::scoped_lock lock(room_->mutex);
  room_->bytes -= std::ssize(executable) + int64_t{sizeof header};
}

void DiskCache::trim() const {
  const std::scoped_lock lock(room_->mutex);
  if (room_->bytes >= 0) return;
  int64_t limit = 0;
  if (!(std::ifstream(folder_ / "limit") >> limit) || limit < 0) limit = kDefaultLimit;

  struct Entry {
    fs::file_time_type used;
    int64_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  int64_t total = 0;
  for (const fs::directory_entry& item : fs::directory_iterator(folder_)) {
    std::error_code gone;
    Entry entry{item.last_write_time(gone), static_cast<int64_t>(item.file_size(gone)), item.path()};
    if (gone || !is_ours(entry.path)) continue;
    if (entry.path.extension() == ".bin") {
      total += entry.bytes;
      entries.push_back(std::move(entry));
    } else if (fs::file_time_type::clock::now() - entry.used > 1h) {
      fs::remove(entry.path, gone);  // Its writer was killed.
    }
  }

  // Other processes write too, so each takes only a share of the room before it looks again.
  const int64_t share = limit / 16;
  std::ranges::sort(entries, {}, &Entry::used);
  const int64_t target = total > limit ? limit - share : limit;
  for (auto entry = entries.begin(); total > target; ++entry) {
    std::error_code gone;
    fs::remove(entry->path, gone);
    total -= entry->bytes;
  }
  room_->bytes = std::min(share, limit - total);
}

// One byte of one file stands for each program, so locks leave nothing behind.
DiskCache::Lock DiskCache::lock(const ir::Hash& program) const {
  make_folder();
  const auto file = std::make_shared<File>(folder_ / "claims", O_RDWR | O_CREAT | O_NOFOLLOW, 0600);
  const auto set_lock = [file, offset = static_cast<off_t>(key_of(program).low >> 2)](short type) {
    const struct flock range{.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
    return fcntl(file->number(), F_OFD_SETLK, &range) == 0;
  };
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (!set_lock(F_WRLCK) && errno == EAGAIN && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(5ms);
  }
  // Closing the file would not do: a child that was forked meanwhile shares it.
  return {nullptr, [set_lock](void* /*nothing*/) { set_lock(F_UNLCK); }};
}

}  // namespace torchtpu::engine
