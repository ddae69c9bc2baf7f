/* Reads cases from stdin and writes each one's result, once for every instruction set. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "combine.h"

int main(void)
{
    static const double factors[] = {0.5, -3, 2};
    int32_t head[4]; /* element, op, count, bytes in each source */
    for (const struct shmd_kernels *set = shmd_instruction_sets(); set->name; set++)
        printf("%s ", set->name);
    puts("");
    while (fread(head, sizeof head, 1, stdin)) {
        size_t nbytes = (size_t)head[3];
        /* Each on its own and of the exact size, so that a sanitizer sees any overrun. */
        char *sources[3] = {0}, *target = malloc(nbytes);
        for (int source = 0; source < head[2]; source++)
            if (!fread(sources[source] = malloc(nbytes), nbytes, 1, stdin))
                return 1;
        struct shmd_combination job = {
            .op = head[1], .count = head[2], .sources = (const char *const *)sources,
            .factors = factors, .divisor = head[2], .nbytes = nbytes, .target = target,
        };
        for (const struct shmd_kernels *set = shmd_instruction_sets(); set->name; set++) {
            set->by_element[head[0]](&job);
            fwrite(target, nbytes, 1, stdout);
        }
        for (int source = 0; source < head[2]; source++)
            free(sources[source]);
        free(target);
    }
    return 0;
}
