/* Preloaded into a process, it makes a long SIGSTOP look like a suspended machine: the monotonic clock
 * stands still, and every other clock runs on. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const long long SECOND = 1000000000;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static long long last, hidden;

int clock_gettime(clockid_t clock, struct timespec *time) {
  if (clock != CLOCK_MONOTONIC) return syscall(SYS_clock_gettime, clock, time);
  pthread_mutex_lock(&mutex);
  syscall(SYS_clock_gettime, clock, time);
  long long now = time->tv_sec * SECOND + time->tv_nsec;
  if (last && now - last > SECOND) hidden += now - last;
  last = now;
  time->tv_sec = (now - hidden) / SECOND;
  time->tv_nsec = (now - hidden) % SECOND;
  pthread_mutex_unlock(&mutex);
  return 0;
}
