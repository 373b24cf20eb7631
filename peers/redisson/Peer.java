import java.util.*;
import java.util.concurrent.*;
import org.redisson.Redisson;
import org.redisson.api.*;
import org.redisson.client.codec.LongCodec;
import org.redisson.config.Config;

/** A JVM service for the interoperation tests. It reads "VERB KEY" and answers with one line. */
public class Peer {
    public static void main(String[] args) throws Exception {
        Config config = new Config().setLockWatchdogTimeout(Long.parseLong(args[2]));
        if (args[1].equals("cluster")) config.useClusterServers().addNodeAddress(args[0]);
        else config.useSingleServer().setAddress(args[0]);
        RedissonClient client = Redisson.create(config);
        System.out.println("ready");
        for (Scanner in = new Scanner(System.in); in.hasNext(); ) {
            String verb = in.next(), key = in.next();
            RLock lock = client.getLock(key);
            System.out.println(switch (verb) {
                case "try" -> lock.tryLock();
                case "lock" -> { lock.lock(); yield "locked"; }
                case "unlock" -> { lock.unlock(); yield "unlocked"; }
                case "fence" -> {
                    RFencedLock fenced = client.getFencedLock(key);
                    long token = fenced.lockAndGetToken();
                    fenced.unlock();
                    yield token;
                }
                // Adds to "count" by a read and then a write, until "stop" is set.
                case "count" -> {
                    RBucket<Long> count = client.getBucket("count", LongCodec.INSTANCE);
                    long turns = 0;
                    for (; !client.getBucket("stop").isExists(); turns++) {
                        lock.lock();
                        count.set(count.get() + 1);
                        lock.unlock();
                    }
                    yield turns;
                }
                default -> throw new IllegalArgumentException(verb);
            });
        }
        System.exit(0);
    }
}
