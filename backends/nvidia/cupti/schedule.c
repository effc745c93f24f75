/* Decides, at each launch, copy or set, whether host activity is recorded.
 *
 * Stretches are measured in steps, and a step's length is guessed from the work itself: it is the longest distance at
 * which a run of three pieces of work has come back twice. Only the stretches' lengths depend on the guess.
 */
#include "collector.h"

#define DETAILED_STEPS 3 /* so that two are whole, wherever it begins */
#define QUIET_STEPS 4
#define MIN_DETAILED 16
#define MIN_QUIET 24
#define DETAILED_SHARE 16 /* work that has no steady step gets one part in this many of its past */
#define MAX_SHARE 20000
#define MAX_GROWTH 5000 /* of a detailed stretch in which the guess grows, as from a token to the call that makes many */
#define TOLERANCE 8 /* two distances agree within one part in this many */

static Table seen_work, seen_runs;
static uint64_t earlier[2];
static uint32_t position, step, step_expires, last_novelty, stretch_start, step_at_start;
static bool in_detail = true;

static void follow_step(uint64_t work) {
    uint64_t *seen = slot(&seen_runs, mix(mix(mix(1, earlier[0]), earlier[1]), work));
    uint32_t last = *seen, last_distance = *seen >> 32, distance = last ? position - last : 0;
    *seen = (uint64_t)distance << 32 | position;
    earlier[0] = earlier[1];
    earlier[1] = work;
    if (!last) last_novelty = position;
    bool steady = distance && labs((long)distance - (long)last_distance) <= distance / TOLERANCE;
    if (steady && (distance >= step || position > step_expires)) {
        step = distance;
        step_expires = position + distance + distance / 2;
    }
}

void restart_schedule(void) {
    in_detail = true;
    stretch_start = last_novelty = position;
    step_at_start = step;
}

bool next_is_detailed(uint64_t work, bool *is_new) {
    position++;
    follow_step(work);
    /* Quiet stretches grow while nothing new happens, and start small again after compiling or tuning. */
    uint32_t settled = stretch_start > last_novelty ? stretch_start - last_novelty : 0;
    uint32_t share = in_detail ? MIN(settled / DETAILED_SHARE, MAX_SHARE) : settled / 2;
    uint32_t in_steps = MIN(DETAILED_STEPS * step, DETAILED_STEPS * step_at_start + MAX_GROWTH);
    uint32_t least = in_detail ? MAX(in_steps, MIN_DETAILED) : MAX(QUIET_STEPS * step, MIN_QUIET);
    uint32_t length = MAX(least, share);
    /* A kernel's first launch is always detailed: it may be its only one, and it pays for loading. */
    *is_new = !(*slot(&seen_work, mix(1, work)))++;
    if (*is_new || position - stretch_start >= length) {
        in_detail = *is_new || !in_detail;
        stretch_start = position;
        step_at_start = step;
    }
    return in_detail;
}
