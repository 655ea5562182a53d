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
  std::string host;  // A numeric IP address.
  int port = 0;
  uint64_t secret = 0;  // A connection that does not open with it is dropped.
};

// Owns a file descriptor.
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

// Connections are one-way: a rank writes on those that it opens, and reads those that it accepts. Each starts with the
// receiver's secret, and a message is its length and then its words.
//
// Its owner guards it with one lock. Only `receive` waits.
class Mailbox {
 public:
  explicit Mailbox(const std::string& host);

  const Address& address() const { return address_; }
  void introduce(int rank, Address address);

  void send(int rank, const Words& message);
  bool has_unsent() const;

  // Whether `rank` has gone, and all that it sent has arrived. We learn of that from our connection to it, so the first
  // call opens one.
  bool has_lost(int rank);

  // Waits, without the lock, until something arrives or `limit` has passed.
  std::vector<Words> receive(std::unique_lock<std::mutex>& lock, std::chrono::milliseconds limit);
  // Makes `receive` return early.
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

  Outgoing& connection_to(int rank);
  void connect_to(const Address& address, Outgoing& connection) const;
  static void transmit(Outgoing& connection);
  bool read(Incoming& connection, std::vector<Words>& messages) const;

  Address address_;
  Descriptor listener_;
  Descriptor wakeup_;
  std::map<int, Address> addresses_;
  std::map<int, Outgoing> outgoing_;
  std::list<Incoming> incoming_;
};

}  // namespace torchtpu::peers
