/* Recognise a digit with no Python:

       fastinfer export examples/digits.keras -o exported --name digits
       cc examples/from_c.c -Iexported exported/libdigits.a -lm -o from_c && ./from_c */
#include <stdio.h>

#include "digits.h"

int main(void) {
    static char scratch[DIGITS_SCRATCH_BYTES];
    float pixels[DIGITS_INPUT0_SIZE] = {0}, probabilities[DIGITS_OUTPUT0_SIZE];
    for (int row = 0; row < 8; row++) pixels[8 * row + 3] = pixels[8 * row + 4] = 16; /* an upright stroke */

    if (digits_predict(1, pixels, probabilities, scratch)) return 1;

    int best = 0;
    for (int digit = 1; digit < DIGITS_OUTPUT0_SIZE; digit++) {
        if (probabilities[digit] > probabilities[best]) best = digit;
    }
    printf("predicted %d\n", best);
    return 0;
}
