// Moves TensorFlow's gRPC traffic from TCP to abstract Unix sockets on which only this user is served. For Linux.
//
// TensorFlow binds 0.0.0.0 whatever it is told, and dials only host:port. So the four socket calls below replace the C
// library's in the import tables (the GOT) of TensorFlow's libraries. Unlike LD_PRELOAD, that works in a process that
// is already running, and leaves Python's own sockets and child processes alone.

#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <netinet/in.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>

namespace {

// These three are set once, before TensorFlow has a server or a channel.
uint32_t first_host;  // The IPv4 address first_host + n stands for the socket worker_sockets[n].
uint32_t num_workers;
sockaddr_un* worker_sockets;

std::atomic<int> server_socket{-1};  // While it is not -1, it replaces each socket that is bound to a port.

// The replacements

bool is_own_user(int connection) {
  ucred peer;
  socklen_t size = sizeof peer;
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

int socket_option(int fd, int name) {
  int value = -1;
  socklen_t size = sizeof value;
  getsockopt(fd, SOL_SOCKET, name, &value, &size);
  return value;
}

// Unlike TCP's, a Unix socket's buffer does not grow by itself. The system may cap the size.
void enlarge_buffer(int connection) {
  const int bytes = 4 << 20;
  setsockopt(connection, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
}

// Makes `fd` another descriptor of the socket `source`. gRPC never blocks on a socket.
int replace_socket(int fd, int source) {
  return dup3(source, fd, O_CLOEXEC) < 0 ? -1 : fcntl(fd, F_SETFL, O_NONBLOCK);
}

bool names_a_port(const sockaddr* address) {
  if (address->sa_family == AF_INET) return reinterpret_cast<const sockaddr_in*>(address)->sin_port != 0;
  return address->sa_family == AF_INET6 && reinterpret_cast<const sockaddr_in6*>(address)->sin6_port != 0;
}

// In host byte order, also if it is mapped into IPv6. Any other address gives 0.
uint32_t ipv4_host(const sockaddr* address) {
  uint32_t host = 0;
  if (address->sa_family == AF_INET) {
    host = reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr;
  } else if (address->sa_family == AF_INET6) {
    const in6_addr& long_host = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
    if (IN6_IS_ADDR_V4MAPPED(&long_host)) memcpy(&host, long_host.s6_addr + 12, sizeof host);
  }
  return ntohl(host);
}

int confined_bind(int fd, const sockaddr* address, socklen_t size) {
  const int server = server_socket;
  return server >= 0 && names_a_port(address) ? replace_socket(fd, server) : bind(fd, address, size);
}

int confined_connect(int fd, const sockaddr* address, socklen_t size) {
  const uint32_t rank = ipv4_host(address) - first_host;
  if (rank >= num_workers || socket_option(fd, SO_TYPE) != SOCK_STREAM) return connect(fd, address, size);
  const int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (connection < 0) return -1;
  enlarge_buffer(connection);
  const sockaddr_un& target = worker_sockets[rank];
  const socklen_t target_size = offsetof(sockaddr_un, sun_path) + 1 + strlen(target.sun_path + 1);
  const bool is_connected = connect(connection, reinterpret_cast<const sockaddr*>(&target), target_size) == 0 &&
                            is_own_user(connection) && replace_socket(fd, connection) == 0;
  close(connection);
  if (is_connected) return 0;
  errno = ECONNREFUSED;  // gRPC tries again later.
  return -1;
}

int confined_accept4(int fd, sockaddr* address, socklen_t* size, int flags) {
  const socklen_t room = size ? *size : 0;
  while (true) {
    const int connection = accept4(fd, address, size, flags);
    if (connection < 0 || socket_option(connection, SO_DOMAIN) != AF_UNIX) return connection;
    if (is_own_user(connection)) {
      enlarge_buffer(connection);
      return connection;
    }
    close(connection);
    if (size) *size = room;
  }
}

int confined_accept(int fd, sockaddr* address, socklen_t* size) { return confined_accept4(fd, address, size, 0); }

// Putting them in place

struct Replacement {
  const char* name;
  void* function;
  bool is_required;
  bool was_found = false;
};

Replacement replacements[] = {
    {"bind", reinterpret_cast<void*>(confined_bind), true},
    {"connect", reinterpret_cast<void*>(confined_connect), true},
    {"accept4", reinterpret_cast<void*>(confined_accept4), true},
    {"accept", reinterpret_cast<void*>(confined_accept), false},
};

// What the headers of a loaded library say about its imports.
class Library {
 public:
  explicit Library(const dl_phdr_info& info) : base_(info.dlpi_addr) {
    for (int index = 0; index < info.dlpi_phnum; ++index) {
      const ElfW(Phdr)& segment = info.dlpi_phdr[index];
      if (segment.p_type == PT_DYNAMIC) dynamic_ = reinterpret_cast<const ElfW(Dyn)*>(base_ + segment.p_vaddr);
      if (segment.p_type == PT_GNU_RELRO) {
        read_only_begin_ = page_of(base_ + segment.p_vaddr);
        read_only_end_ = page_of(base_ + segment.p_vaddr + segment.p_memsz);
      }
    }
  }

  // Calls go through the first table, or with -fno-plt through the second. False if one cannot be written to.
  bool redirect() const { return redirect(DT_JMPREL, DT_PLTRELSZ) && redirect(DT_RELA, DT_RELASZ); }

 private:
  bool redirect(int table_tag, int size_tag) const {
    const auto* relocations = table<Elf64_Rela>(table_tag);
    const auto* symbols = table<Elf64_Sym>(DT_SYMTAB);
    const char* names = table<char>(DT_STRTAB);
    const size_t count = value(size_tag) / sizeof(Elf64_Rela);
    for (size_t index = 0; index < count; ++index) {
      const size_t symbol = ELF64_R_SYM(relocations[index].r_info);
      if (symbol == 0 || symbols[symbol].st_shndx != SHN_UNDEF) continue;
      for (Replacement& each : replacements) {
        if (strcmp(names + symbols[symbol].st_name, each.name) != 0) continue;
        if (!write(base_ + relocations[index].r_offset, each.function)) return false;
        each.was_found = true;
      }
    }
    return true;
  }

  bool write(uintptr_t slot, void* function) const {
    void* page = reinterpret_cast<void*>(page_of(slot));
    const bool is_read_only = read_only_begin_ <= slot && slot < read_only_end_;
    if (is_read_only && mprotect(page, getpagesize(), PROT_READ | PROT_WRITE) != 0) return false;
    *reinterpret_cast<void**>(slot) = function;
    return !is_read_only || mprotect(page, getpagesize(), PROT_READ) == 0;
  }

  uintptr_t value(int tag) const {
    for (const ElfW(Dyn)* entry = dynamic_; entry && entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
  }

  template <typename T>
  const T* table(int tag) const {
    const uintptr_t address = value(tag);  // Some loaders have added the base, and some have not.
    return reinterpret_cast<const T*>(address < base_ ? base_ + address : address);
  }

  static uintptr_t page_of(uintptr_t address) { return address - address % getpagesize(); }

  const uintptr_t base_;
  const ElfW(Dyn)* dynamic_ = nullptr;
  uintptr_t read_only_begin_ = 0, read_only_end_ = 0;
};

// The wheels link gRPC into TensorFlow's libraries. Other builds load it as a library of its own.
int redirect_if_tensorflow(dl_phdr_info* info, size_t, void*) {
  const char* slash = strrchr(info->dlpi_name, '/');
  const char* file = slash ? slash + 1 : info->dlpi_name;
  const bool may_hold_grpc = strstr(file, "tensorflow") || strstr(file, "libgrpc");
  return may_hold_grpc && !Library(*info).redirect();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Replaces the socket calls. Returns null, or else the reason why TensorFlow is not confined.
const char* rtf_replace_socket_calls() {
  if (dl_iterate_phdr(redirect_if_tensorflow, nullptr) != 0) return "the system forbids changes to its import tables";
  for (const Replacement& each : replacements) {
    if (each.is_required && !each.was_found) return "this build of it does not import the C library's socket calls";
  }
  return nullptr;
}

// From now on, a connection to the IPv4 address `host` + n goes to the abstract socket `names[n]`.
void rtf_route(uint32_t host, uint32_t count, const char* const* names) {
  worker_sockets = new sockaddr_un[count]();
  for (uint32_t rank = 0; rank < count; ++rank) {
    worker_sockets[rank].sun_family = AF_UNIX;
    strncpy(worker_sockets[rank].sun_path + 1, names[rank], sizeof worker_sockets[rank].sun_path - 2);
  }
  first_host = host;
  num_workers = count;
}

// A server that starts from now on gets the listening Unix socket `fd` in place of its port. -1 ends that.
void rtf_serve_on(int fd) { server_socket = fd; }

}  // extern "C"
#pragma GCC visibility pop
