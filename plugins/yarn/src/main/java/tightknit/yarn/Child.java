package tightknit.yarn;

import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.RejectedExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** A child process. Only background threads touch its pipes, so every wait for it can time out. */
final class Child {
  private static final Logger LOG = LoggerFactory.getLogger(Child.class);
  private static final int LOGGED_LINES_A_MINUTE = 60;

  /** How long the exit code and the last lines of standard error are waited for. */
  private static final int EXIT_WAIT_MS = 200;

  private final Process process;
  private final ExecutorService pipes =
      Executors.newSingleThreadExecutor(work -> daemon("pipes", work));
  private final Thread errorLogger;
  private volatile String lastErrorLine = "";

  Child(List<String> command) throws IOException {
    process = new ProcessBuilder(command).start();
    errorLogger = daemon("log", () -> logErrors(command.get(0), process.getErrorStream()));
    errorLogger.start();
  }

  static Thread daemon(String job, Runnable work) {
    Thread thread = new Thread(work, "tightknit-" + job);
    thread.setDaemon(true);
    return thread;
  }

  /** Writes {@code request}, and returns the next line or null if there are no more. */
  String exchange(String request, long deadlineMs) throws IOException {
    Callable<String> exchange =
        () -> {
          if (!request.isEmpty()) {
            process.getOutputStream().write(request.getBytes(StandardCharsets.UTF_8));
            process.getOutputStream().flush();
          }
          return Lines.read(process.getInputStream());
        };
    try {
      return pipes.submit(exchange).get(deadlineMs, TimeUnit.MILLISECONDS);
    } catch (TimeoutException late) {
      throw new IOException("it gave no answer in time");
    } catch (ExecutionException failure) {
      throw new IOException(failure.getCause().getMessage(), failure.getCause());
    } catch (RejectedExecutionException killed) {
      throw new IOException("it has ended", killed);
    } catch (InterruptedException interrupted) {
      Thread.currentThread().interrupt();
      throw new IOException("the wait for it was interrupted", interrupted);
    }
  }

  boolean awaitExit(long deadlineMs) throws InterruptedException {
    return process.waitFor(deadlineMs, TimeUnit.MILLISECONDS);
  }

  /** Says how the process ended. Call this after its output has ended. */
  String describeExit() throws InterruptedException {
    if (!awaitExit(EXIT_WAIT_MS)) {
      return "it closed its output";
    }
    errorLogger.join(EXIT_WAIT_MS);
    String cause = lastErrorLine.isEmpty() ? "" : " after " + Lines.quote(lastErrorLine);
    return "it exited with code " + process.exitValue() + cause;
  }

  /** Kills the process in the background: closing a pipe blocks while a grandchild holds it. */
  void kill() {
    pipes.shutdown();
    daemon("kill", process::destroyForcibly).start();
  }

  /** Copies standard error to the log, at a limited rate. */
  private void logErrors(String program, InputStream errors) {
    try {
      long minuteStart = System.nanoTime();
      for (int logged = 1; ; logged++) {
        String line = Lines.read(errors);
        if (line == null) {
          return;
        }
        lastErrorLine = line;
        LOG.warn("{} says: {}", program, line);
        // A flood is left in the pipe, where it holds up only its writer.
        if (logged % LOGGED_LINES_A_MINUTE == 0) {
          TimeUnit.NANOSECONDS.sleep(minuteStart + TimeUnit.MINUTES.toNanos(1) - System.nanoTime());
          minuteStart = System.nanoTime();
        }
      }
    } catch (IOException | InterruptedException problem) {
      LOG.debug("No longer reading what {} says", program, problem);
    }
  }
}
