// redsync as a contender. benches/src/external.rs describes the lines it reads and prints.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/go-redsync/redsync/v4"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/redis/go-redis/v9"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	connect := func() *redis.Client {
		return redis.NewClient(&redis.Options{Addr: strings.TrimPrefix(os.Args[1], "redis://")})
	}
	store, ctx := connect(), context.Background()
	var clients []*redsync.Redsync
	for range 4 {
		clients = append(clients, redsync.New(goredis.NewPool(connect())))
	}
	fmt.Println("ready")
	var clientCount, tasks, millis int
	var hot bool
	for {
		if _, err := fmt.Scan(&clientCount, &tasks, &hot, &millis); err != nil {
			return
		}
		turns, worst := make([]int64, tasks), make([]int64, tasks)
		start := time.Now()
		var group sync.WaitGroup
		for task := range tasks {
			key := fmt.Sprint("own:", task)
			if hot {
				key = "hot"
			}
			mutex := clients[task%clientCount].NewMutex(key, redsync.WithExpiry(30*time.Second), redsync.WithTries(1<<30))
			group.Go(func() {
				for ; time.Since(start) < time.Duration(millis)*time.Millisecond; turns[task]++ {
					asked := time.Now()
					check(mutex.Lock())
					worst[task] = max(worst[task], int64(time.Since(asked)))
					if hot {
						count, err := store.Get(ctx, "counter").Int64()
						check(err)
						check(store.Set(ctx, "counter", count+1, 0).Err())
					}
					_, err := mutex.Unlock()
					check(err)
				}
			})
		}
		group.Wait()
		var total int64
		for _, count := range turns {
			total += count
		}
		fmt.Println(total, int64(time.Since(start)), slices.Max(worst), slices.Min(turns), slices.Max(turns))
	}
}
