/* Pins a cgroup that the caller already has: pin NAME CGROUP */
#include <cgpin.h>
#include <stdio.h>

static int pin(const char *name, const char *cgroup)
{
    cgpin_client *client = NULL;
    cgpin_error *error = NULL;

    cgpin_request *request = cgpin_request_new(name);
    cgpin_member *member = cgpin_request_member(request, NULL);
    cgpin_resources *resources = cgpin_member_resources(member);
    cgpin_member_set_cgroup(member, cgroup);
    cgpin_resources_set_exclusive_cpuset(resources, "8-9");
    cgpin_resources_set_cpuset_mems(resources, "1");
    cgpin_resources_set_millicores(resources, 1500);
    cgpin_resources_set_hugepages(resources, 2 << 20, 64 << 20);
    if (cgpin_client_open(NULL, &client, &error) || cgpin_client_admit(client, request, NULL, NULL, &error))
        fprintf(stderr, "cannot pin %s: %s\n", cgroup, cgpin_error_message(error));

    cgpin_code code = cgpin_error_code(error);
    cgpin_error_free(error);
    cgpin_request_free(request);
    cgpin_client_free(client);
    return code != CGPIN_OK;
}

int main(int argc, char **argv)
{
    return argc == 3 ? pin(argv[1], argv[2]) : 2;
}
