// Short messages between ranks over TCP. A rank connects only to those that it talks to.
#pragma once

#include <chrono>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace torchtpu::peers {

using Clock = std::chrono::steady_clock;
using Words = std::vector<uint64_t>;

struct Address {
  std::string host;  // In numbers.
  int port = 0;
  uint64_t secret = 0;  // A connection that does not open with it is dropped.
};

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();
  int get() const { return number_; }

 private:
  int number_ = -1;
};

// Its owner guards it with one lock. Nothing but `receive` waits.
class Mailbox {
 public:
  explicit Mailbox(const std::string& host);

  const Address& address() const { return address_; }
  void introduce(int rank, Address address);

  void send(int rank, const Words& message);
  bool has_unsent() const;

  // Whether `rank` has gone, and all that it sent has arrived. The first question starts the watch.
  bool has_lost(int rank);

  // Waits, without the lock, until something arrives or `limit` has passed.
  std::vector<Words> receive(std::unique_lock<std::mutex>& lock, std::chrono::milliseconds limit);
  void wake() const;

 private:
  struct Outgoing {
    Descriptor socket;
    std::string unsent;
    std::optional<Clock::time_point> broken_at;
  };
  struct Incoming {
    Descriptor socket;
    std::string unread{};
    bool is_trusted = false;
  };

  Outgoing& link_to(int rank);
  void connect_to(const Address& address, Outgoing& link) const;
  static void transmit(Outgoing& link);
  bool read(Incoming& link, std::vector<Words>& messages) const;

  Address address_;
  Descriptor listener_;
  Descriptor alarm_;
  std::map<int, Address> known_;
  std::map<int, Outgoing> outgoing_;
  std::list<Incoming> incoming_;
};

}  // namespace torchtpu::peers
