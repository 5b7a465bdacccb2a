/* The system calls of link.pyx whose arguments are macros, and a flag that two processes share. */
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Python and its C library may have been built before these existed, as conda-forge's were. */
#ifdef __linux__
#include <sys/syscall.h>
enum { CLOSE_ON_EXEC = 1, ALLOW_SEALING = 2, ADD_SEALS = 1033, GET_SEALS = 1034 };
enum { SEAL_SEALS = 1, SEAL_SHRINK = 2, SEAL_GROW = 4 };

/* A memfd whose size can never change, or -1 with errno set. */
static inline int new_sealed_memory(off_t size) {
    int fd = syscall(SYS_memfd_create, "rlmesh", CLOSE_ON_EXEC | ALLOW_SEALING);
    if (fd >= 0 && (ftruncate(fd, size) || fcntl(fd, ADD_SEALS, SEAL_SEALS | SEAL_SHRINK | SEAL_GROW))) {
        int cause = errno;
        close(fd);
        errno = cause;
        return -1;
    }
    return fd;
}

static inline int cannot_shrink(int fd) {
    int seals = fcntl(fd, GET_SEALS);
    return seals >= 0 && (seals & SEAL_SHRINK);
}
#else
static inline int new_sealed_memory(off_t size) {
    errno = ENOSYS;
    return -1;
}

static inline int cannot_shrink(int fd) { return 0; }
#endif

typedef union {
    struct cmsghdr header;
    char room[CMSG_SPACE(sizeof(int))];
} Control;

/* One packet, with the descriptor `passed` unless that is negative. */
static inline ssize_t send_packet(int fd, void *data, size_t size, int passed, int wait) {
    struct iovec part = {data, size};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    Control control;
    if (passed >= 0) {
        memset(&control, 0, sizeof control);
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(sizeof(int));
        memcpy(CMSG_DATA(&control.header), &passed, sizeof(int));
    }
#ifndef MSG_NOSIGNAL
#define MSG_NOSIGNAL 0
#endif
    return sendmsg(fd, &message, MSG_NOSIGNAL | (wait ? 0 : MSG_DONTWAIT));
}

/* Never waits. `passed` gets the packet's first descriptor or -1; any others are closed. */
static inline ssize_t receive_packet(int fd, void *data, size_t room, int *passed) {
    struct iovec part = {data, room};
    Control control;
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    ssize_t size = recvmsg(fd, &message, MSG_DONTWAIT);
    struct cmsghdr *header = size < 0 ? NULL : CMSG_FIRSTHDR(&message);
    *passed = -1;
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
        for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
            int one;
            memcpy(&one, CMSG_DATA(header) + at, sizeof(int));
            if (at) close(one); else *passed = one;
        }
    }
    return size;
}

static inline int flag_is_set(void *flag) {
    return __atomic_load_n((uint32_t *)flag, __ATOMIC_ACQUIRE) != 0;
}

static inline void set_flag(void *flag, int value) {
    __atomic_store_n((uint32_t *)flag, value, __ATOMIC_RELEASE);
}
