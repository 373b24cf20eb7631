import java.util.*;
import java.util.concurrent.*;
import org.redisson.Redisson;
import org.redisson.api.*;
import org.redisson.client.codec.LongCodec;
import org.redisson.config.Config;

/** Redisson as a contender. benches/src/external.rs describes the lines it reads and prints. */
public class Bench {
    public static void main(String[] args) throws Exception {
        boolean fair = args[1].equals("fair");
        List<RedissonClient> clients = new ArrayList<>();
        for (int i = 0; i < 5; i++) {
            Config config = new Config();
            config.useSingleServer().setAddress(args[0]).setTimeout(30_000);
            clients.add(Redisson.create(config));
        }
        RBucket<Long> counter = clients.get(4).getBucket("counter", LongCodec.INSTANCE);
        System.out.println("ready");
        for (Scanner in = new Scanner(System.in); in.hasNext(); ) {
            if (in.hasNext("offer")) {
                in.next();
                System.out.println(offer(clients.get(0).getLock("sale"), in.nextInt(), in.nextLong() * 1_000_000));
                continue;
            }
            int clientCount = in.nextInt(), tasks = in.nextInt();
            boolean hot = in.nextBoolean();
            long millis = in.nextLong();
            long[] turns = new long[tasks], worst = new long[tasks], start = new long[1];
            CyclicBarrier go = new CyclicBarrier(tasks, () -> start[0] = System.nanoTime());
            List<Callable<Void>> work = new ArrayList<>();
            for (int i = 0; i < tasks; i++) {
                int task = i;
                RedissonClient client = clients.get(task % clientCount);
                String key = hot ? "hot" : "own:" + task;
                RLock lock = fair ? client.getFairLock(key) : client.getLock(key);
                work.add(() -> {
                    go.await();
                    for (long asked; (asked = System.nanoTime()) < start[0] + millis * 1_000_000; turns[task]++) {
                        lock.lock();
                        worst[task] = Math.max(worst[task], System.nanoTime() - asked);
                        if (hot) counter.set(counter.get() + 1);
                        lock.unlock();
                    }
                    return null;
                });
            }
            ExecutorService threads = Executors.newFixedThreadPool(tasks);
            for (Future<Void> done : threads.invokeAll(work)) done.get();
            long elapsed = System.nanoTime() - start[0];
            threads.shutdown();
            LongSummaryStatistics all = Arrays.stream(turns).summaryStatistics();
            System.out.println(all.getSum() + " " + elapsed + " " + Arrays.stream(worst).max().getAsLong()
                + " " + all.getMin() + " " + all.getMax());
        }
        System.exit(0);
    }

    /** The load of benches/src/overload.rs: a wait of 1 s, a lease of 5 s and a body of 5 ms. */
    static int offer(RLock lock, int rate, long nanos) {
        Executor afterBody = CompletableFuture.delayedExecutor(5, TimeUnit.MILLISECONDS, Runnable::run);
        List<CompletableFuture<Boolean>> calls = new ArrayList<>();
        long start = System.nanoTime();
        for (long number = 0, due; (due = number * 1_000_000_000 / rate) < nanos; number++) {
            java.util.concurrent.locks.LockSupport.parkNanos(start + due - System.nanoTime());
            long owner = start + number;
            calls.add(lock.tryLockAsync(1, 5, TimeUnit.SECONDS, owner).thenCompose(held -> !held
                ? CompletableFuture.completedFuture(false)
                : CompletableFuture.supplyAsync(() -> System.nanoTime() - start, afterBody)
                    .thenCompose(ended -> lock.unlockAsync(owner).thenApply(done -> ended >= nanos / 2 && ended < nanos)))
                .exceptionally(error -> false).toCompletableFuture());
        }
        return (int) calls.stream().filter(CompletableFuture::join).count();
    }
}
