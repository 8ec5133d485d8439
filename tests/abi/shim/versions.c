/* Prints the version of the library that it is linked to, then of each that its arguments name. */

#include <dlfcn.h>
#include <stdio.h>

int ncclGetVersion(int *version);

int main(int argc, char **argv) {
    for (int index = 0; index < argc; index++) {
        int version, (*get)(int *) = index ? dlsym(dlopen(argv[index], RTLD_NOW), "ncclGetVersion") : ncclGetVersion;
        get(&version);
        printf("%d%s\n", version, get == ncclGetVersion ? "" : " from another copy");
    }
    return 7;
}
