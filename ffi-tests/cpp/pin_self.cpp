// Pins its own process with owning pointers, and checks the grant against its affinity.
#include <cgpin.h>
#include <sched.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <memory>

namespace {

template <typename T> using Owned = std::unique_ptr<T, void (*)(T *)>;

cgpin_error *error = nullptr;

void check(cgpin_code code)
{
    if (code != CGPIN_OK) {
        std::fprintf(stderr, "%s: %s\n", cgpin_error_name(error), cgpin_error_message(error));
        std::exit(1);
    }
}

} // namespace

int main()
{
    cgpin_client *opened = nullptr;
    check(cgpin_client_open(nullptr, &opened, &error));
    Owned<cgpin_client> client(opened, cgpin_client_free);

    Owned<cgpin_request> request(cgpin_request_new("cpp"), cgpin_request_free);
    cgpin_request_set_auto_release(request.get(), true);
    cgpin_member *member = cgpin_request_member(request.get(), nullptr);
    cgpin_member_set_pid(member, getpid());
    cgpin_resources_set_exclusive_cpus(cgpin_member_resources(member), 3);
    cgpin_reply *answered = nullptr;
    check(cgpin_client_admit(client.get(), request.get(), nullptr, &answered, &error));
    Owned<cgpin_reply> reply(answered, cgpin_reply_free);

    cpu_set_t granted, allowed;
    const cgpin_idset *cpus = cgpin_grant_exclusive_cpus(cgpin_reply_grant(reply.get()));
    check(cgpin_idset_mask(cpus, &granted, sizeof granted, nullptr, &error));
    bool pinned = sched_getaffinity(0, sizeof allowed, &allowed) == 0 && CPU_EQUAL(&granted, &allowed);
    return pinned && CPU_COUNT(&allowed) == 3 ? 0 : 1;
}
