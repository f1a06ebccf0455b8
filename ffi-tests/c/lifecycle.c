/* Every call on a real kernel, through the daemon if one runs: lifecycle served|embedded */
#include "check.h"

#include <fcntl.h>
#include <linux/sched.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>

static cgpin_client *client;
static bool is_v2;

static const char *cpus_of(const cgpin_member_grant *member)
{
    return cgpin_idset_list(cgpin_member_grant_cpus(member));
}

static cgpin_reply *admit(cgpin_request *request)
{
    cgpin_reply *reply;
    OK(cgpin_client_admit(client, request, NULL, &reply, &error));
    cgpin_request_free(request);
    return reply;
}

static void the_machine_is_described(void)
{
    cgpin_request *request = cgpin_request_new("pinned");
    cgpin_resources *resources = cgpin_member_resources(cgpin_request_member(request, NULL));
    cgpin_resources_set_exclusive_cpuset(resources, "14-15");
    cgpin_resources_set_memory(resources, 64 * MIB);
    cgpin_reply *reply = admit(request);

    cgpin_machine *machine;
    OK(cgpin_client_machine(client, NULL, &machine, &error));
    CHECK(cgpin_machine_cgroup_mode(machine) == (is_v2 ? CGPIN_CGROUP_MODE_V2 : CGPIN_CGROUP_MODE_V1));
    LIST(cgpin_machine_online_cpus(machine), "0-15");
    LIST(cgpin_machine_reserved_cpus(machine), "0");
    LIST(cgpin_machine_shared_cpus(machine), "0-13");
    LIST(cgpin_machine_allocatable_cpus(machine), "1-15");
    LIST(cgpin_machine_free_cpus(machine), "1-13");
    LIST(cgpin_machine_nodes(machine), "0-1");
    LIST(cgpin_machine_node_cpus(machine, 1), "8-15");
    CHECK(!cgpin_machine_node_cpus(machine, 2) && strstr(cgpin_machine_json(machine), "\"distances\""));
    CHECK(cgpin_machine_allocatable_bytes(machine, 1, 0) - cgpin_machine_free_bytes(machine, 1, 0) == 64 * MIB);
    CHECK(cgpin_machine_free_bytes(machine, 1, 2 * MIB) == 64 * MIB);
    cgpin_machine_free(machine);
    release(client, reply);
}

static void a_process_is_pinned_resized_and_released(void)
{
    cgpin_request *request = exclusive("db", 2);
    cgpin_request_set_dry_run(request, true);
    cgpin_reply *planned = admit(request), *reply;
    FAILS(cgpin_client_get(client, "db", NULL, &reply, &error), CGPIN_ERR_NOT_FOUND, "db");
    cgpin_reply *granted = admit(exclusive("db", 2));
    SAME(cpus_of(only_member(granted)), cpus_of(only_member(planned)));

    pid_t idler = start_idler();
    request = cgpin_request_new_for_grant(cgpin_reply_grant(granted));
    cgpin_member_set_pid(cgpin_request_member(request, NULL), idler);
    OK(cgpin_client_attach(client, request, NULL, NULL, &error));
    cgpin_request_free(request);
    SAME(allowed_cpus(idler), cpus_of(only_member(granted)));

    request = exclusive("db", 4);
    OK(cgpin_client_resize(client, request, NULL, &reply, &error));
    CHECK(cgpin_idset_count(cgpin_member_grant_exclusive_cpus(only_member(reply))) == 4);
    SAME(allowed_cpus(idler), cpus_of(only_member(reply)));
    cgpin_reply_free(reply);
    FAILS(cgpin_client_admit(client, request, NULL, NULL, &error), CGPIN_ERR_CONFLICT, "db");
    cgpin_request_free(request);
    request = exclusive("big", 14);
    FAILS(cgpin_client_admit(client, request, NULL, NULL, &error), CGPIN_ERR_DEFERRED, "14");
    cgpin_request_free(request);

    request = cgpin_request_new_for_grant(cgpin_reply_grant(granted));
    FAILS(cgpin_client_release(client, request, NULL, NULL, &error), CGPIN_ERR_BUSY, "tasks");
    kill_and_reap(idler);
    OK(cgpin_client_release(client, request, NULL, &reply, &error));
    CHECK(cgpin_reply_released(reply) && !cgpin_reply_grant(reply));
    cgpin_reply_free(reply);

    cgpin_reply *successor = admit(exclusive("db", 1));
    OK(cgpin_client_release(client, request, NULL, &reply, &error));
    CHECK(!cgpin_reply_released(reply) && count_grants(client) == 1);
    cgpin_reply_free(reply);
    cgpin_request_free(request);
    release(client, successor);
    cgpin_reply_free(granted);
    cgpin_reply_free(planned);
}

static void members_come_are_bound_and_go(void)
{
    cgpin_request *request = cgpin_request_new("pod");
    cgpin_request_set_enforcement(request, CGPIN_ENFORCEMENT_ADOPTED);
    cgpin_resources_set_exclusive_cpus(cgpin_request_reserve(request), 2);
    cgpin_reply *pod = admit(request), *reply;

    request = cgpin_request_new_for_grant(cgpin_reply_grant(pod));
    cgpin_resources_set_exclusive_cpus(cgpin_member_resources(cgpin_request_member(request, "app")), 2);
    OK(cgpin_client_add_member(client, request, NULL, NULL, &error));
    cgpin_request_free(request);

    /* ffi-tests/in-guest keeps a process in this cgroup. */
    request = cgpin_request_new_for_grant(cgpin_reply_grant(pod));
    cgpin_member_set_cgroup(cgpin_request_member(request, "app"), "/runtime");
    OK(cgpin_client_bind(client, request, NULL, &reply, &error));
    cgpin_request_free(request);
    pid_t resident = atoi(read_file("/sys/fs/cgroup%s/runtime/cgroup.procs", is_v2 ? "" : "/cpuset"));
    SAME(allowed_cpus(resident), cgpin_idset_list(cgpin_grant_exclusive_cpus(cgpin_reply_grant(pod))));

    request = cgpin_request_new_for_grant(cgpin_reply_grant(pod));
    cgpin_request_member(request, "app");
    cgpin_request_set_binding_id(request, cgpin_member_grant_binding_id(only_member(reply)));
    cgpin_reply_free(reply);
    OK(cgpin_client_remove_member(client, request, NULL, &reply, &error));
    CHECK(cgpin_reply_released(reply));
    cgpin_reply_free(reply);
    cgpin_request_free(request);
    release(client, pod);
    SAME(allowed_cpus(resident), "0-15");
}

static void a_child_is_cloned_into_its_cgroup(void)
{
    cgpin_reply *reply = admit(exclusive("clone", 1));
    int fd = -1;
    cgpin_code code = cgpin_cgroup_open(cgpin_member_grant_cgroup(only_member(reply)), &fd, &error);
    if (is_v2) {
        OK(code);
        CHECK(fcntl(fd, F_GETFD) == FD_CLOEXEC);
        struct clone_args arguments = {.flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = (unsigned)fd};
        pid_t child = (pid_t)syscall(SYS_clone3, &arguments, sizeof arguments);
        while (child == 0)
            pause();
        CHECK(child > 0 && close(fd) == 0);
        SAME(allowed_cpus(child), cpus_of(only_member(reply)));
        kill_and_reap(child);
    } else {
        FAILS(code, CGPIN_ERR_UNSUPPORTED, "cgroup v2");
    }
    release(client, reply);
}

static void changes_are_watched(void)
{
    cgpin_watch *watch;
    OK(cgpin_client_watch(client, NULL, &watch, &error));
    cgpin_reply *reply = admit(exclusive("seen", 1));
    const cgpin_event_type kinds[] = {CGPIN_EVENT_SNAPSHOT, CGPIN_EVENT_ADMITTED, CGPIN_EVENT_RELEASED};
    for (size_t seen = 0; seen < COUNT(kinds);) {
        cgpin_event *event;
        CHECK(poll(&(struct pollfd){.fd = cgpin_watch_fd(watch), .events = POLLIN}, 1, 60000) == 1);
        OK(cgpin_watch_try_next(watch, &event, &error));
        if (event)
            CHECK(cgpin_event_kind(event) == kinds[seen] && cgpin_event_sequence(event) == seen++);
        if (cgpin_event_kind(event) == CGPIN_EVENT_ADMITTED)
            release(client, reply);
        cgpin_event_free(event);
    }
    cgpin_watch_free(watch);
}

static void *admit_one_cpu(void *name)
{
    return admit(exclusive(name, 1));
}

static void threads_share_the_client(void)
{
    char names[][2] = {"a", "b", "c", "d"};
    pthread_t threads[COUNT(names)];
    void *replies[COUNT(names)];
    for (size_t i = 0; i < COUNT(names); i++)
        CHECK(pthread_create(&threads[i], NULL, admit_one_cpu, names[i]) == 0);
    for (size_t i = 0; i < COUNT(names); i++) {
        CHECK(pthread_join(threads[i], &replies[i]) == 0);
        SAME(cgpin_grant_name(cgpin_reply_grant(replies[i])), names[i]);
        for (size_t other = 0; other < i; other++)
            CHECK(strcmp(cpus_of(only_member(replies[i])), cpus_of(only_member(replies[other]))) != 0);
    }
    for (size_t i = 0; i < COUNT(names); i++)
        release(client, replies[i]);
}

static void all_is_well_and_nothing_is_inheritable(void)
{
    cgpin_health *health;
    OK(cgpin_client_health(client, NULL, &health, &error));
    if (!cgpin_health_healthy(health))
        fail(AT, "%s", cgpin_health_json(health));
    SAME(cgpin_health_version(health), cgpin_version());
    cgpin_health_free(health);

    char *reply;
    OK(cgpin_client_call(client, "List", NULL, NULL, &reply, &error));
    SAME(reply, "{\"grants\":[]}");
    cgpin_string_free(reply);
    for (int fd = 3; fd < 256; fd++)
        CHECK(fcntl(fd, F_GETFD) != 0);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2 && strstr(read_file("/proc/cmdline"), "cgpin.guest=1"));
    CHECK(close_range(3, ~0u, 0) == 0);
    is_v2 = access("/sys/fs/cgroup/cgroup.controllers", F_OK) == 0;
    if (strcmp(argv[1], "served") == 0) {
        FAILS(cgpin_client_embed(NULL, NULL, NULL, &client, &error), CGPIN_ERR_DAEMON_RUNNING, "/run/cgpin/api/socket");
        OK(cgpin_client_connect(NULL, NULL, &client, &error));
    } else {
        FAILS(cgpin_client_connect(NULL, NULL, &client, &error), CGPIN_ERR_UNAVAILABLE, "no daemon");
        OK(cgpin_client_embed(NULL, NULL, NULL, &client, &error));
    }
    RUN(the_machine_is_described);
    RUN(a_process_is_pinned_resized_and_released);
    RUN(members_come_are_bound_and_go);
    RUN(a_child_is_cloned_into_its_cgroup);
    RUN(changes_are_watched);
    RUN(threads_share_the_client);
    RUN(all_is_well_and_nothing_is_inheritable);
    cgpin_client_free(client);
}
