/* Reading a profile, and the process's folder: /tmp/strict-PID.
 *
 * The profile is that folder's file `profile`, or else the file in STRICT_PROFILE. A line is
 *     [nodeN] DEVICE KEY=VALUE...
 * It adds the device or changes it, on every host or on that one. The device `*` is all so far. */
#include "strict.h"

#include <stdarg.h>
#include <stddef.h>
#include <sys/stat.h>

static struct device devices[MAX_HOSTS][MAX_DEVICES];

static const struct device DEFAULTS = {
    .transport = IBV_TRANSPORT_IB, .max_qp = 131072, .max_srq = 1 << 23, .max_inline = 512,
    .switch_mtu = 4096, .lossless_class = -1, .late_writes = 1, .pkeys = {0xffff},
};

#define KEY(field) {#field, offsetof(struct device, field)}
static const struct { const char *name; size_t offset; } KEYS[] = {
    KEY(transport), KEY(ethernet), KEY(down), KEY(absent), KEY(gbps), KEY(zone), KEY(network),
    KEY(rail), KEY(max_qp), KEY(max_srq), KEY(max_inline), KEY(mlx5_queues), KEY(needs_sge),
    KEY(old_library), KEY(switch_mtu), KEY(lossless_class), KEY(timeouts), KEY(late_writes),
    KEY(pkeys[0]), KEY(pkeys[1]), KEY(pkeys[2]), KEY(pkeys[3]),
};

void violation(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("strict verbs: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    abort();
}

const char *own_folder(void)
{
    static __thread char folder[32];
    snprintf(folder, sizeof folder, "/tmp/strict-%d", getpid());
    mkdir(folder, 0700);
    return folder;
}

/* Opens a file in the process's folder, and makes the folders above it. */
static FILE *open_own(const char *mode, const char *device, const char *name)
{
    char path[256];
    snprintf(path, sizeof path, "%s/%s/%s", own_folder(), device, name);
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        mkdir(path, 0700);
        *slash = '/';
    }
    return fopen(path, mode);
}

/* Adds a line to the file `journal`, from which tests learn what the program has asked for. */
void journal(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    FILE *file = open_own("ae", ".", "journal");
    vfprintf(file, format, arguments);
    fputc('\n', file);
    fclose(file);
    va_end(arguments);
}

static void set(struct device *device, const char *word)
{
    if (sscanf(word, "driver=%31s", device->driver) == 1)
        return;
    for (size_t n = 0; n < sizeof KEYS / sizeof *KEYS; n++) {
        size_t len = strlen(KEYS[n].name);
        if (!strncmp(word, KEYS[n].name, len) && word[len] == '=') {
            *(int *)((char *)device + KEYS[n].offset) = strtol(word + len + 1, NULL, 0);
            return;
        }
    }
    violation("a profile has the unknown key %s", word);
}

static void apply(struct device *of_host, const char *name, const char *settings)
{
    bool is_all = !strcmp(name, "*");
    for (struct device *device = of_host; device < of_host + MAX_DEVICES; device++) {
        if (!*device->name && !is_all) {
            *device = DEFAULTS;
            strcpy(device->name, name);
        }
        if (is_all ? !*device->name : strcmp(device->name, name))
            continue;
        char word[64];
        int len;
        for (const char *rest = settings; sscanf(rest, "%63s%n", word, &len) == 1; rest += len)
            set(device, word);
        if (!is_all)
            return;
    }
}

static void write_own(const char *device, const char *name, const char *format, int value)
{
    FILE *file = open_own("we", device, name);
    fprintf(file, format, value);
    fclose(file);
}

/* Writes the files that the kernel would have in /sys/class/infiniband. */
static void write_sysfs(const struct device *device)
{
    write_own(device->name, "device/numa_node", "%d\n", device->zone);
    write_own(device->name, "ports/1/rate", "%d Gb/sec (4X)\n", device->gbps);
    for (int index = 0; index < 4; index++) {
        char name[64];
        snprintf(name, sizeof name, "ports/1/gid_attrs/types/%d", index);
        write_own(device->name, name, index % 2 ? "RoCE v%d\n" : "IB/RoCE v%d\n", 1 + index % 2);
    }
    char link[128];
    snprintf(link, sizeof link, "%s/%s/device/driver", own_folder(), device->name);
    unlink(link);
    if (symlink(device->driver, link))
        violation("%s has no driver", device->name);
}

void load_profile(int own_host)
{
    static char loaded[8192];
    char text[sizeof loaded] = "";
    FILE *file = open_own("re", ".", "profile") ?: fopen(getenv("STRICT_PROFILE") ?: "", "re");
    if (!file || !fread(text, 1, sizeof text - 1, file))
        violation("there is no profile: set STRICT_PROFILE");
    fclose(file);
    if (!strcmp(text, loaded))
        return;
    strcpy(loaded, text);

    memset(devices, 0, sizeof devices);
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
        int only = -1, skipped = 0, len;
        char name[32];
        sscanf(line, " node%d%n", &only, &skipped);
        if (sscanf(line + skipped, "%31s%n", name, &len) == 1 && *name != '#')
            for (int host = 0; host < MAX_HOSTS; host++)
                if (only < 0 || only == host)
                    apply(devices[host], name, line + skipped + len);
    }
    for (int index = 0; index < MAX_DEVICES; index++)
        if (device_at(own_host, index))
            write_sysfs(device_at(own_host, index));
}

const struct device *device_at(int host, int index)
{
    if (host < 0 || host >= MAX_HOSTS || index < 0 || index >= MAX_DEVICES)
        return NULL;
    const struct device *device = &devices[host][index];
    return *device->name && !device->absent ? device : NULL;
}
