/* Callers that race each other, and a daemon that is killed under them: race CGPIND */
#include "check.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>

enum { RACERS = 32, ALLOCATABLE = 15, THREADS = 4, KILLS = 2 };

static cgpin_client *client;
static const char *cgpind;

struct board {
    pthread_barrier_t barrier;
    atomic_int holders[ALLOCATABLE + 1], refusals;
};

/* Half of the racers use the engine that they inherit, and half open their own. */
static void race(struct board *board, int number)
{
    char name[16];
    snprintf(name, sizeof name, "racer-%d", number);
    cgpin_request *request = exclusive(name, 1);
    cgpin_member_set_pid(cgpin_request_member(request, NULL), getpid());
    cgpin_request_set_auto_release(request, true);
    pthread_barrier_wait(&board->barrier);
    if (number % 2)
        OK(cgpin_client_embed(NULL, NULL, NULL, &client, &error));
    cgpin_reply *reply;
    cgpin_code code = cgpin_client_admit(client, request, NULL, &reply, &error);
    if (code == CGPIN_ERR_DEFERRED) {
        board->refusals++;
    } else {
        OK(code);
    }
    pthread_barrier_wait(&board->barrier);
    if (code == CGPIN_OK) {
        LIST(cgpin_member_grant_cpus(only_member(reply)), allowed_cpus(getpid()));
        board->holders[atoi(allowed_cpus(getpid()))]++;
    }
}

static void embedded_processes_never_get_the_same_cpu(void)
{
    struct board *board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    CHECK(board != MAP_FAILED && pthread_barrier_init(&board->barrier, &shared, RACERS) == 0);
    OK(cgpin_client_embed(NULL, NULL, NULL, &client, &error));

    pid_t racers[RACERS];
    for (int i = 0; i < RACERS; i++) {
        if ((racers[i] = fork()) == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            race(board, i);
            _exit(0);
        }
    }
    for (int i = 0; i < RACERS; i++)
        expect_success(racers[i]);
    for (int cpu = 0; cpu <= ALLOCATABLE; cpu++)
        CHECK(board->holders[cpu] == (cpu > 0));
    CHECK(board->refusals == RACERS - ALLOCATABLE && count_grants(client) == 0);
    cgpin_client_free(client);
}

static pid_t start_daemon(void)
{
    pid_t daemon = fork();
    if (daemon == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execl(cgpind, "cgpind", "--log-file", "/run/cgpind.log", NULL);
        _exit(127);
    }
    return daemon;
}

static atomic_bool calling;
static atomic_int rounds;

/* A name is admitted once, so an admission that ran twice is a conflict or a grant left over. */
static void *admit_and_release(void *unused)
{
    for (int round = 0; calling; round++) {
        char name[32];
        snprintf(name, sizeof name, "t%d-%d", gettid(), round);
        cgpin_request *request = exclusive(name, 1);
        /* The library retries for some seconds, which a slow machine's restart can outlast. */
        cgpin_request_set_token(request, name);
        cgpin_reply *reply;
        cgpin_code code;
        while ((code = cgpin_client_admit(client, request, NULL, &reply, &error)) == CGPIN_ERR_UNAVAILABLE)
            FAILS(code, CGPIN_ERR_UNAVAILABLE, "");
        OK(code);
        cgpin_request_free(request);
        request = cgpin_request_new_for_grant(cgpin_reply_grant(reply));
        while ((code = cgpin_client_release(client, request, NULL, NULL, &error)) == CGPIN_ERR_UNAVAILABLE)
            FAILS(code, CGPIN_ERR_UNAVAILABLE, "");
        OK(code);
        cgpin_request_free(request);
        cgpin_reply_free(reply);
        rounds++;
    }
    return unused;
}

static void await_progress(void)
{
    for (int goal = rounds + 2 * THREADS; rounds < goal;)
        usleep(10000);
}

static void calls_under_signals_outlive_a_killed_daemon(void)
{
    signal(SIGPIPE, SIG_DFL);
    pid_t daemon = start_daemon();
    while (cgpin_client_connect(NULL, NULL, &client, NULL) != CGPIN_OK)
        usleep(20000);
    pthread_t threads[THREADS];
    calling = true;
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, admit_and_release, NULL) == 0);
    start_signal_storm();
    for (int i = 0; i < KILLS; i++) {
        await_progress();
        kill_and_reap(daemon);
        daemon = start_daemon();
    }
    await_progress();
    calling = false;
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    stop_signal_storm();
    CHECK(count_grants(client) == 0);

    kill_and_reap(daemon);
    cgpin_context *context;
    OK(cgpin_context_new(200, &context, &error));
    FAILS(cgpin_client_call(client, "List", NULL, context, NULL, &error), CGPIN_ERR_TIMED_OUT, "");
    cgpin_context_free(context);
    cgpin_client_free(client);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2 && strstr(read_file("/proc/cmdline"), "cgpin.guest=1"));
    cgpind = argv[1];
    alarm(300);
    RUN(embedded_processes_never_get_the_same_cpu);
    RUN(calls_under_signals_outlive_a_killed_daemon);
}
