package tightknit.yarn;

import java.io.IOException;
import java.util.Collections;
import java.util.Set;
import java.util.TreeSet;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;

/** The helper's reply, checked against its question: YARN itself checks only the size of a set. */
final class Answer {
  /** The chosen GPUs. Empty if too few of the free GPUs are healthy. */
  final Set<Device> chosen = new TreeSet<>();

  /** The ids of the chosen GPUs. */
  final Set<Integer> ids;

  /** The ids of the free GPUs that have failed. */
  final Set<Integer> failed;

  /** The cost, or the reason that none are chosen. */
  final String remark;

  Answer(String line, long serial, Question question) throws IOException {
    String[] words = line.split(" ", 4);
    if (words.length < 4 || !words[0].equals(Long.toString(serial))) {
      throw invalid(line, question);
    }
    ids = parseIds(words[1], line, question);
    failed = parseIds(words[2], line, question);
    remark = words[3];
    boolean fits = question.free.size() - failed.size() >= question.count;
    int expectedCount = fits ? question.count : 0;
    if (ids.size() != expectedCount || !Collections.disjoint(ids, failed)) {
      throw invalid(line, question);
    }
    for (Integer id : ids) {
      chosen.add(question.free.get(id));
    }
  }

  /** Parses a list of distinct ids, all of which must be free in {@code question}. */
  private static Set<Integer> parseIds(String list, String line, Question question)
      throws IOException {
    Set<Integer> ids = new TreeSet<>();
    if (list.equals("-")) {
      return ids;
    }
    for (String word : list.split(",", -1)) {
      Integer id;
      try {
        id = Integer.valueOf(word);
      } catch (NumberFormatException notAnId) {
        throw invalid(line, question);
      }
      if (!question.free.containsKey(id) || ids.contains(id)) {
        throw invalid(line, question);
      }
      ids.add(id);
    }
    return ids;
  }

  private static IOException invalid(String line, Question question) {
    return new IOException(
        "it wrote " + Lines.quote(line) + ", which is no answer to `" + question + "`");
  }
}
