// The C side of benches/bindings.py, which says what a reader does.

#include <pthread.h>
#include <redraft.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { MOST_THREADS = 64 };
static RedraftEngine *engine;
static const char *request;

static void check(RedraftError *error) {
    if (error) {
        fprintf(stderr, "%s\n", error->message);
        exit(1);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void *read_reply(void *bytes) {
    RedraftStream *stream;
    RedraftEvent *event;
    check(redraft_stream_new(engine, request, &stream));
    while (check(redraft_stream_next(stream, &event)), event) {
        *(size_t *)bytes += event->text_length;
        redraft_event_free(event);
    }
    redraft_stream_free(stream);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    check(redraft_engine_new(argv[1], argv[2], &engine));
    request = argv[3];
    for (int count; scanf("%d", &count) == 1 && count <= MOST_THREADS;) {
        pthread_t threads[MOST_THREADS];
        size_t bytes[MOST_THREADS] = {0}, total = 0;
        double began = now();
        for (int i = 0; i < count; i++)
            if (pthread_create(&threads[i], NULL, read_reply, &bytes[i])) return 1;
        for (int i = 0; i < count; i++) {
            pthread_join(threads[i], NULL);
            total += bytes[i];
        }
        printf("%f %zu\n", now() - began, total);
        fflush(stdout);
    }
    redraft_engine_free(engine);
}
