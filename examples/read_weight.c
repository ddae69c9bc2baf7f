/* Prints the start of one tensor of a model that is in shmd, with no Python and no copy.
 *
 *     cc -o read_weight read_weight.c
 *     shmd preload model.safetensors          # prints the copy's name
 *     ./read_weight /run/shmd NAME lm_head.weight [VERSION]
 *
 * VERSION is what `shmd ls` shows after the @, if anything. A larger program would use libraries
 * for protobuf and JSON. docs/contributing/protocol.md explains each step. */
#define _GNU_SOURCE
#include <err.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

typedef struct {
    size_t size;
    unsigned char data[4096];
} Message;

/* Appends a protobuf field that is a string or a message. */
static void put(Message *to, int field, const void *value, size_t size)
{
    if (to->size + size + 3 > sizeof to->data)
        errx(1, "that name is too long");
    to->data[to->size++] = (unsigned char)(field << 3 | 2);
    if (size > 127)
        to->data[to->size++] = (unsigned char)(size | 128);
    to->data[to->size++] = (unsigned char)(size > 127 ? size >> 7 : size);
    memcpy(to->data + to->size, value, size);
    to->size += size;
}

/* Sends a DescriptorRequest. Returns the first descriptor of the reply, or -1. All stay open. */
static int call(int daemon, int field, const Message *body)
{
    Message request = {0}, reply;
    put(&request, field, body->data, body->size);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))];
    struct iovec space = {reply.data, sizeof reply.data};
    struct msghdr packet = {
        .msg_iov = &space, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    if (send(daemon, request.data, request.size, 0) < 0 || recvmsg(daemon, &packet, 0) < 0)
        err(1, "the daemon");
    int descriptor = -1;
    if (CMSG_FIRSTHDR(&packet))
        memcpy(&descriptor, CMSG_DATA(CMSG_FIRSTHDR(&packet)), sizeof descriptor);
    return descriptor;
}

static int open_segment(const char *folder, const char *name, const char *version)
{
    enum { HELLO = 1, GOODBYE = 4, OPEN = 5 };
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/descriptors.sock", folder);
    int daemon = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    if (connect(daemon, (struct sockaddr *)&address, sizeof address))
        err(1, "%s", address.sun_path);
    Message empty = {0};
    Message acquire = {3, {20 << 3, 1, 1}}; /* choosing = true, for the newest copy */
    Message open = {2, {2 << 3, 1}};        /* readonly = true */
    put(&acquire, 2, name, strlen(name));
    put(&acquire, 3, version, strlen(version));
    put(&open, 1, acquire.data, acquire.size);
    call(daemon, HELLO, &empty);
    int lease = call(daemon, OPEN, &open);
    call(daemon, GOODBYE, &empty);
    if (lease < 0)
        errx(1, "%s is not loaded", name);
    return lease;
}

int main(int argc, char **argv)
{
    if (argc < 4 || argc > 5)
        errx(2, "usage: read_weight SOCKET_DIR NAME TENSOR [VERSION]");
    int lease = open_segment(argv[1], argv[2], argc > 4 ? argv[4] : "");
    struct stat status;
    fstat(lease, &status);
    const char *file = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, lease, 0);
    if (file == MAP_FAILED)
        err(1, "mmap");

    /* From here on it is any safetensors file: a length, that much JSON, and the data. */
    uint64_t length;
    memcpy(&length, file, sizeof length);
    char key[512], entry[512] = "", dtype[16], shape[256];
    snprintf(key, sizeof key, "\"%s\":{\"dtype\":", argv[3]);
    const char *found = memmem(file + 8, length, key, strlen(key)), *data = file + 8 + length;
    if (!found)
        errx(1, "it has no tensor %s", argv[3]);
    found += strlen(key);
    snprintf(entry, sizeof entry, "%.*s", (int)(data - found), found);
    size_t start, stop;
    const char *format = "\"%15[^\"]\",\"shape\":%255[^]]],\"data_offsets\":[%zu,%zu";
    if (sscanf(entry, format, dtype, shape, &start, &stop) != 4)
        errx(1, "cannot parse %s", entry);

    printf("%s %s %s]:", argv[3], dtype, shape);
    size_t width = !strcmp(dtype, "F32") ? 4 : !strcmp(dtype, "BF16") ? 2 : 1;
    for (size_t at = start; at < stop && at < start + 8 * width; at += width) {
        float value = 0; /* a bfloat16 is the upper half of one */
        memcpy((char *)&value + sizeof value - width, data + at, width);
        width > 1 ? printf(" %g", value) : printf(" %02x", (unsigned char)data[at]);
    }
    puts("");
}
