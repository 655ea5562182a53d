#include "peers/mailbox.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <random>
#include <system_error>

namespace torchtpu::peers {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr size_t kWord = sizeof(uint64_t);

// We notice a rank's end on our connection to it, while its last messages may still be on their way on its connection
// to us. So it counts as lost only after this long.
constexpr std::chrono::seconds kGrace{1};

using Endpoint = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Endpoint resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  return {getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) == 0 ? found : nullptr, freeaddrinfo};
}

bool should_retry() { return errno == EAGAIN || errno == EINTR || errno == EINPROGRESS; }

void append(std::string& bytes, const uint64_t* words, size_t count) {
  bytes.append(reinterpret_cast<const char*>(words), count * kWord);
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Mailbox::Mailbox(const std::string& host) : wakeup_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  const Endpoint here = resolve(host, 0);
  if (here) listener_ = Descriptor(socket(here->ai_family, SOCK_STREAM | kSocketFlags, 0));
  sockaddr_in6 bound{};  // Its port lies where that of an IPv4 address does.
  socklen_t size = sizeof bound;
  if (!here || bind(listener_.get(), here->ai_addr, here->ai_addrlen) != 0 || listen(listener_.get(), SOMAXCONN) != 0 ||
      getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot listen for other ranks on " + host);
  }
  std::random_device random;
  address_ = {host, ntohs(bound.sin6_port), uint64_t{random()} << 32 | random()};
}

void Mailbox::introduce(int rank, Address address) {
  const auto connection = outgoing_.find(rank);
  if (connection != outgoing_.end() && addresses_[rank].secret != address.secret)
    connect_to(address, connection->second = {});
  addresses_[rank] = std::move(address);
}

Mailbox::Outgoing& Mailbox::connection_to(int rank) {
  const auto [entry, is_new] = outgoing_.try_emplace(rank);
  if (is_new) connect_to(addresses_.at(rank), entry->second);
  return entry->second;
}

void Mailbox::connect_to(const Address& address, Outgoing& connection) const {
  const Endpoint there = resolve(address.host, address.port);
  if (there) connection.socket = Descriptor(socket(there->ai_family, SOCK_STREAM | kSocketFlags, 0));
  const int yes = 1;
  setsockopt(connection.socket.get(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
  if (!there || (connect(connection.socket.get(), there->ai_addr, there->ai_addrlen) != 0 && !should_retry())) {
    connection.broken_at = Clock::now();
  }
  append(connection.unsent, &address.secret, 1);
  wake();
}

void Mailbox::transmit(Outgoing& connection) {
  if (connection.broken_at) return connection.unsent.clear();
  const ssize_t sent =
      ::send(connection.socket.get(), connection.unsent.data(), connection.unsent.size(), MSG_NOSIGNAL);
  if (sent >= 0) connection.unsent.erase(0, sent);
  if (sent < 0 && !should_retry()) connection.broken_at = Clock::now();
}

void Mailbox::send(int rank, const Words& message) {
  Outgoing& connection = connection_to(rank);
  const uint64_t length = message.size();
  append(connection.unsent, &length, 1);
  append(connection.unsent, message.data(), length);
  transmit(connection);
  if (!connection.unsent.empty()) wake();
}

bool Mailbox::has_unsent() const {
  return std::ranges::any_of(outgoing_,
                             [](const auto& to) { return !to.second.broken_at && !to.second.unsent.empty(); });
}

bool Mailbox::has_lost(int rank) {
  const Outgoing& connection = connection_to(rank);
  return connection.broken_at && Clock::now() - *connection.broken_at > kGrace;
}

void Mailbox::wake() const { eventfd_write(wakeup_.get(), 1); }

std::vector<Words> Mailbox::receive(std::unique_lock<std::mutex>& lock, std::chrono::milliseconds limit) {
  std::vector<pollfd> watched{{listener_.get(), POLLIN, 0}, {wakeup_.get(), POLLIN, 0}};
  for (const Incoming& connection : incoming_) watched.push_back({connection.socket.get(), POLLIN, 0});
  std::vector<Outgoing*> open;
  for (auto& [rank, connection] : outgoing_) {
    if (connection.broken_at) continue;
    open.push_back(&connection);
    watched.push_back(
        {connection.socket.get(), static_cast<short>(connection.unsent.empty() ? POLLIN : POLLIN | POLLOUT), 0});
  }
  lock.unlock();
  poll(watched.data(), watched.size(), static_cast<int>(limit.count()));
  lock.lock();

  std::vector<Words> messages;
  auto next = watched.begin() + 2;
  for (auto connection = incoming_.begin(); connection != incoming_.end(); ++next) {
    connection = next->revents && !read(*connection, messages) ? incoming_.erase(connection) : std::next(connection);
  }
  for (Outgoing* connection : open) {
    // Nobody answers on such a connection, so all that can be read from it is its end.
    if (next->revents & ~POLLOUT) connection->broken_at = Clock::now();
    if ((next++)->revents) transmit(*connection);
  }
  eventfd_t count = 0;
  if (watched[1].revents) eventfd_read(wakeup_.get(), &count);
  if (watched[0].revents) {
    Descriptor accepted(accept4(listener_.get(), nullptr, nullptr, kSocketFlags));
    if (accepted.get() >= 0) incoming_.push_back({std::move(accepted)});
  }
  return messages;
}

// Gives false if the connection is of no more use.
bool Mailbox::read(Incoming& connection, std::vector<Words>& messages) const {
  std::array<char, 1 << 16> chunk;
  const ssize_t size = recv(connection.socket.get(), chunk.data(), chunk.size(), 0);
  if (size <= 0) return size < 0 && should_retry();
  connection.unread.append(chunk.data(), size);
  size_t used = 0;
  for (uint64_t first = 0; connection.unread.size() - used >= kWord; used += kWord) {
    std::memcpy(&first, &connection.unread[used], kWord);
    if (!std::exchange(connection.is_trusted, true)) {
      if (first != address_.secret) return false;
      continue;
    }
    if (first >= (connection.unread.size() - used) / kWord) break;
    std::memcpy(messages.emplace_back(first).data(), &connection.unread[used + kWord], first * kWord);
    used += first * kWord;
  }
  connection.unread.erase(0, used);
  return true;
}

}  // namespace torchtpu::peers
